"""State machines for leases and loads. Time is passed in; no I/O and no locks."""
