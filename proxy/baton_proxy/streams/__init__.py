"""Relays a stream to its client, and continues it after its engine has died."""
