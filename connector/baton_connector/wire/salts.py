"""Carries a cache salt inside a request's id, for the routes on which vLLM drops `cache_salt`.

The id is the one thing that every route passes on to the engine's core.
"""

import re

_MARK = "-salt"
_SALT = re.compile(f"{_MARK}([0-9a-f]{{32}})")


def id_suffix(salt: str) -> bytes:
    return f"{_MARK}{salt}".encode()


def salt_in(request_id: str) -> str | None:
    """Return the last salt in a request's id, since a client chooses how the id begins."""
    found = _SALT.findall(request_id)
    return found[-1] if found else None
