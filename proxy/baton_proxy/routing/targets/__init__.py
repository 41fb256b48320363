"""Serving to two latency targets: what to do with each request, and how many engines it takes."""
