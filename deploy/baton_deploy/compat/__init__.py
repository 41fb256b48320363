"""Where the modules of the first release are now, and what only they keep alive."""

MOVED: dict[str, tuple[str, ...]] = {}
