"""Reading and writing the bytes of a KV cache."""
