"""A client's stream: bytes in, bytes out, and how it goes on after its engine has died."""
