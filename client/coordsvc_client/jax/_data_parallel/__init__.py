"""What a round of `train` computes: a call of `step_fn`, with its sums."""
