"""From an image's file to the rows that a model reads in place of tokens."""
