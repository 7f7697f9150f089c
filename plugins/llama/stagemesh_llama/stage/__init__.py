"""A range of a model's layers: what it needs, which devices take it, and running it."""
