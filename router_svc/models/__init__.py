"""Which model, and which version of its weights, a request gets."""
