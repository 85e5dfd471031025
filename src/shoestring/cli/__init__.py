"""The command line: each command parses, calls `api` and prints."""
