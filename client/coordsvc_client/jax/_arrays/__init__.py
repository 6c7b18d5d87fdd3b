"""Pytrees to host bytes and back, shard by shard."""
