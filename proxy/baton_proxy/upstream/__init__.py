"""The clients through which the proxy makes every call to an engine."""
