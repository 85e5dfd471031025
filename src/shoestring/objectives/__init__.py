"""Pretraining objectives: from rows of text to loss terms."""
