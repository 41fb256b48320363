"""The one way to call an engine."""
