"""Chaos testing: faults against real processes, a record of what clients saw, and its checkers."""
