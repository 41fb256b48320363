"""Decides which engine gets each leg. This package does no I/O."""
