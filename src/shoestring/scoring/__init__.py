"""Metrics, the baselines that a score stands beside, and zero-shot scoring."""
