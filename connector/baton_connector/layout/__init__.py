"""Where KV lies in memory and which rank holds it. No sockets, no tensors."""
