"""How a proxy learns the token ids of a stream, and gives them to the engine that takes it over.

A leg asks with `baton_output` in its `kv_transfer_params`: the ids that the answer has so far,
which at first are none. The engine streams the answer from its start, with those tokens as its
beginning. It tells the ids of all new ones in a comment at the end of an event:

    data: {...}
    :baton 504,3575

While a parser holds tokens back or hides them, their ids come in events that have nothing else.
"""

import re
from collections.abc import Iterable

OUTPUT_KEY = "baton_output"
MARK = b"\n:baton "
EMPTY_EVENT = b":baton\n\n"

_TOLD = re.compile(MARK + rb"([0-9,]*)")
_ALONE = re.compile(rb":baton" + MARK + rb"[0-9,]*\n\n")


def with_ids(event: bytes, ids: Iterable[int]) -> bytes:
    return b"%b%b%b\n\n" % (event[:-2], MARK, ",".join(map(str, ids)).encode())


def ids_in(events: bytes) -> list[int]:
    return [int(each) for told in _TOLD.findall(events) for each in told.split(b",") if each]


def count_unshown(events: bytes) -> int:
    """Count the ids that are in events of their own."""
    return sum(each.count(b",") + 1 for each in _ALONE.findall(events))


def without_ids(events: bytes) -> bytes:
    return _TOLD.sub(b"", _ALONE.sub(b"", events))
