"""Moves frames and buffers between two processes, and knows nothing of KV."""
