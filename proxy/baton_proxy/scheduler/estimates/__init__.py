"""Learns the latency of engines and links, and the load that the traffic puts on them."""
