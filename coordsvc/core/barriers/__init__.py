"""Each kind of barrier, and the pass that settles them after an event."""
