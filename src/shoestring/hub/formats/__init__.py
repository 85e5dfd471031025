"""Each design in transformers: its configuration and the names of its weights."""
