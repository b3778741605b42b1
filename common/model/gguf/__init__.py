"""Models in GGUF files, presented as transformers would have saved them."""
