"""Measures coordsvc beside its peers. `make bench ARGS=--help` says how to run it."""
