"""The routes, and what a request body means: whether it splits, and how each leg is written."""
