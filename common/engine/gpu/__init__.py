"""What the engine does only on a GPU: the card's self-test, graphs, and running a step ahead."""
