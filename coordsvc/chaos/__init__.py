"""Checks histories against the guarantees."""
