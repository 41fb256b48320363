"""The connector's side in one rank: from the cache tensors to the bytes that cross."""
