"""How a proxy learns the token ids of a stream, and gives them to the engine that takes it over.

A leg asks with `baton_output` in its `kv_transfer_params`: the ids that the answer has so far,
which at first are none. The engine streams the answer from its start, with those tokens as its
beginning. It tells the ids of all new ones in a comment at the end of an event:

    data: {...}
    :baton 504,3575
"""

import re
from collections.abc import Iterable

OUTPUT_KEY = "baton_output"
MARK = b"\n:baton "

_TOLD = re.compile(MARK + rb"([0-9,]*)")


def with_ids(event: bytes, ids: Iterable[int]) -> bytes:
    return b"%b%b%b\n\n" % (event[:-2], MARK, ",".join(map(str, ids)).encode())


def ids_in(events: bytes) -> list[int]:
    return [int(each) for told in _TOLD.findall(events) for each in told.split(b",") if each]


def without_ids(events: bytes) -> bytes:
    return _TOLD.sub(b"", events)
