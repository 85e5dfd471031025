"""The training step, the loop around it, evaluation, and recovery from divergence."""
