"""The history of a run, and how it is recorded and stored."""
