"""Parses and builds what all routes share: bodies, headers, errors, events, usage and tickets."""
