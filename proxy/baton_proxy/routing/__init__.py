"""Which engine gets a leg. Decisions only: no I/O."""
