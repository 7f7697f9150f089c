"""Callers: their keys, their limits, and what each has used."""
