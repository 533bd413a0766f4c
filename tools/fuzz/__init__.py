"""Fuzz the parsers of nestsave: `python -m tools.fuzz --help`."""
