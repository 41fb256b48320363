"""Decides when and where each request runs. It does no I/O, and is given the time."""
