"""The cuda back end on a model of Llama 3 8B's shape, with random weights."""
