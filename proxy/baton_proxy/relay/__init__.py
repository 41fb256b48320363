"""One request's life, and the HTTP client that carries its legs."""
