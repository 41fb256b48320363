"""The clients' side: their connections and keys, the admin routes, and shutting down."""
