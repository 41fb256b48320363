"""The teams that share a cluster, and their limits. The time is always passed in."""
