"""Tokens, chat templates and the parsers of answers, run in processes of their own."""
