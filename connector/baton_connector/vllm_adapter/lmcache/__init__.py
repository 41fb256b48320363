"""The guards around LMCache."""
