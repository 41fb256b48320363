"""The ids under which engines store answers. An id says all that any replica needs to find one.

    resp_ | 16 random digits | team: 16 | engine: 8 | cached tokens: 6 | tokens added to a cache: 6

A team's part needs no secret: an id with another part there is one that no engine has.
"""

import hashlib
import os
import re

from baton_proxy.formats.usage import CacheCounts

_OWN = re.compile(r"resp_([0-9a-f]{16})([0-9a-f]{16})([0-9a-f]{8})([0-9a-f]{6})([0-9a-f]{6})")
_NO_COUNT = 0xFFFFFF  # the engine's own are right


def new_id(team: str, server: bytes, counts: CacheCounts | None) -> str:
    nonce = os.urandom(8).hex()
    cached, created = (counts.cached, counts.created) if counts else (_NO_COUNT, _NO_COUNT)
    numbers = "".join(f"{min(max(0, each), _NO_COUNT):06x}" for each in (cached, created))
    return f"resp_{nonce}{_tag(nonce, team.encode(), 8)}{_tag(nonce, server, 4)}{numbers}"


def suffix_of(team: str) -> str:
    """Return what sets a team's ids apart on the engines, if its clients have chosen them."""
    return f".{_tag('', team.encode(), 8)}"


def was_made_for(answer_id: str, team: str) -> bool:
    found = _OWN.fullmatch(answer_id)
    return found is not None and found[2] == _tag(found[1], team.encode(), 8)


def began_on(answer_id: str, server: bytes) -> bool:
    found = _OWN.fullmatch(answer_id)
    return found is not None and found[3] == _tag(found[1], server, 4)


def counts_in(answer_id: str) -> CacheCounts | None:
    """Return the prefill engine's counts. The decode engine has stored its own instead."""
    found = _OWN.fullmatch(answer_id)
    if found is None or int(found[4], 16) == _NO_COUNT:
        return None
    return CacheCounts(int(found[4], 16), int(found[5], 16))


def _tag(nonce: str, name: bytes, size: int) -> str:
    return hashlib.blake2b(nonce.encode() + b" " + name, digest_size=size).hexdigest()
