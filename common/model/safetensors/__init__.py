"""Quantised checkpoints in transformers' layout: AWQ, GPTQ, compressed-tensors and FP8."""
