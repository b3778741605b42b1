"""Which workers and stores there are, and whether they are healthy."""
