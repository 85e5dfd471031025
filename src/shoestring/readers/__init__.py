"""Turning the bytes of a user's files into documents or rows, each with its place."""
