"""Throwaway meshes on this machine, and the prompts to try them with, for the demo and bench."""
