"""Checkpoints: their format, where they are kept, and their writing in the background."""
