"""The cuda ops of `--gpu-numerics cpu`, which compute the native ops' very bits.

A tensor core adds floats in an order of its own, so the kernels here use FMAs, in the order of
csrc/. Kernels that follow that order at no cost serve both modes, and are not in this package.
"""
