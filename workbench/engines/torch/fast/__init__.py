"""The fast path: packed prefix trees through the layers, with a backward pass of our own."""
