"""Faults, and the processes and links that they strike."""
