"""What crosses the wire on any route: bodies, headers, errors, events, usage, tickets. No I/O."""
