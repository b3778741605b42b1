"""Quantised weights: one description for every format, and a reader for each kind of file."""
