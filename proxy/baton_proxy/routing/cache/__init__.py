"""Tracks what each engine is believed to have cached."""
