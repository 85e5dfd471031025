"""Modelling files that travel with an export which no class of transformers can hold."""
