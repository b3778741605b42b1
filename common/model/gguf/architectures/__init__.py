"""From each architecture's GGUF metadata to the config.json of its family."""
