"""Helpers for sharing one event loop among all streams and background jobs."""
