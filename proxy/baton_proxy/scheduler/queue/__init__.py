"""Orders the requests that wait, and chooses which to refuse."""
