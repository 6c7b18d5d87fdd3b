"""The parts of the table. Each has a `measure` that yields its rows as they are ready."""
