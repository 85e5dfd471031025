"""Fused operations for the CPU, in C. Each has a PyTorch fallback in `models`."""
