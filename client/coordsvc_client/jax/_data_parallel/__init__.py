"""The protocol of `train`: a state machine with no I/O, and its driver."""
