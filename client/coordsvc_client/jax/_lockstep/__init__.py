"""Rounds in which all members take one state forward, for `train` and `train_diloco`."""
