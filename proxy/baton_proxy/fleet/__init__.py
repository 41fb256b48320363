"""Tracks which engines exist, whether they are healthy, and how loaded and fast they are."""
