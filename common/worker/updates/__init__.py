"""A worker's side of `kvrelay update`: several versions of its weights, in one engine."""
