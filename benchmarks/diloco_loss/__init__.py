"""What DiLoCo, kills and int8 each cost in held-out loss, at the same number of tokens."""
