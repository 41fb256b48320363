"""Measures a JSON text before it is parsed. What parsing costs goes by its values, not its size."""

from array import array
from itertools import accumulate

from baton_proxy.formats import errors
from baton_proxy.loop.pacing import Steps

MAX_NESTING = 256
MAX_FIELDS = 1024
MAX_VALUES = 2_500_000  # token ids are the only thing that real clients send millions of
MAX_PARTS = 500_000  # strings, lists and objects; a `logit_bias` can name a whole vocabulary
MAX_DIGITS = 1000  # reading a number takes the square of its length
FEW_VALUES = 16_000  # so many can be parsed and walked within one turn of the loop

_SMALL_BYTES = 256 << 10
_PIECE_BYTES = 64 << 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}:"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00")  # as signed bytes
_ALL_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * (MAX_DIGITS + 1)


def is_plainly_small(data: bytes) -> bool:
    """Return whether a body is too small to need measuring. `replace` is faster than `count`."""
    if len(data) > _SMALL_BYTES:
        return False
    rest = data.replace(b"[", b"", MAX_NESTING).replace(b"{", b"", MAX_NESTING)
    if (
        len(data) > FEW_VALUES
        and len(data) - len(data.replace(b",", b"", FEW_VALUES)) == FEW_VALUES
    ):
        return False
    return len(data) - len(rest) < MAX_NESTING


def count_values(data: bytes, is_body: bool = True) -> Steps[int]:
    """Count a JSON text's values, with every pass in C. Raises `ApiError` once over a limit."""
    commas = quotes = containers = depth = top_marks = 0
    escape = b""
    for at in range(0, len(data), _PIECE_BYTES):
        piece = (escape + data[at : at + _PIECE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        stretches = piece.replace(b'\\"', b"").split(b'"')
        bare = b" ".join(stretches[quotes % 2 :: 2])  # what is outside strings
        steps = bare.translate(_DEPTH_STEPS, _NOT_STRUCTURE)
        depths = list(accumulate(array("b", steps), initial=depth))
        quotes += len(stretches) - 1
        commas += bare.count(b",")
        containers += steps.count(1)
        top_marks += depths.count(1) - (depth == 1)  # a field has one or two
        depth = depths[-1]
        if max(depths) > MAX_NESTING:
            raise errors.too_deep(MAX_NESTING)
        if is_body and top_marks > 2 * MAX_FIELDS + 1:
            raise too_many_fields()
        if containers + quotes // 2 > MAX_PARTS:
            raise errors.too_many(MAX_PARTS, "strings, lists and objects")
        if commas >= MAX_VALUES:
            raise errors.too_many(MAX_VALUES, "values")
        if _LONG_NUMBER in bare.translate(_ALL_ZEROS):
            raise errors.too_many(MAX_DIGITS, "digits in one number")
        yield
    return commas + containers


def too_many_fields() -> errors.ApiError:
    return errors.too_many(MAX_FIELDS, "top-level fields")
