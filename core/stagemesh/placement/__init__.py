"""Deciding which node holds which layers. Values in, values out."""
