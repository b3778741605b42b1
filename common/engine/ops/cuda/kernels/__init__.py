"""Triton kernels whose results for a row do not depend on the other rows of a step.

Every sum has one order, which the model's shapes and the token's position fix. A tensor core adds
16 products at a time to a running total, so the size of a tile changes no bit as long as the inputs
are added in rising order. The self-test checks this on each card.
"""
