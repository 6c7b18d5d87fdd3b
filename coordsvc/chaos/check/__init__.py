"""Judges a history against the guarantees."""
