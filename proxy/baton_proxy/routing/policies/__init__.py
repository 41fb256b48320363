"""Holds one policy per file. A new file is a new value of `--policy`, with no other edit."""
