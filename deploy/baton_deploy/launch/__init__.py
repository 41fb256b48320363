"""What starting an engine takes: its hardware, model, flags and processes."""
