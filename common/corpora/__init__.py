"""A corpus's passages as workers see them: encoded alone, and reused inside a prompt."""
