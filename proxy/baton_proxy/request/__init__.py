"""One request's life. `exchange.py` is the place to start reading."""
