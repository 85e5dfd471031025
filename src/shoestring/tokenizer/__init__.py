"""Training, loading and using tokenizers."""
