"""Triton kernels that follow the order of csrc/, sum for sum."""
