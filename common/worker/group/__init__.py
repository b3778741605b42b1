"""A worker made of several processes. Rank 0 leads, and the cluster sees only rank 0."""
