"""Dtypes, memory, and one adapter for each array library."""
