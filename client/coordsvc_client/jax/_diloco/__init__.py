"""What a round of `train_diloco` computes: a window of inner steps, and an outer step."""
