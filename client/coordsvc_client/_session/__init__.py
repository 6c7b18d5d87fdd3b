"""The protocol's state, and the stream that carries it."""
