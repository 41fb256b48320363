"""One source of engines a file. Each tells `Membership` all that it sees, whenever that changes."""
