"""Runs workers on a Ray cluster. This file does not import Ray, which is an extra."""
