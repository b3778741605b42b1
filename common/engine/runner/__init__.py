"""Runs one planned step on a back end, and owns the memory that it needs."""
