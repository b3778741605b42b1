"""`kvrelay simulate`: the real policy and scheduler, with step times in place of kernels."""
