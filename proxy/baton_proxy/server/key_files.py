"""Reads a file of keys, one a line. No message here may quote the file."""

import re
from pathlib import Path

from baton_connector.wire.references import is_reference
from baton_proxy.settings import IS_A_NAME, fits_a_header

_COMMENT = re.compile(r"(?:^|\s)#")
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?:\s+#.*)?""")
_KEY_WORD = r"[\w.-]*(?:key|token|secret|password)s?"
# Each would make a key that nobody was given, and some of them one that anybody could guess.
_MISTAKES = {
    "an assignment": rf"^(?:export )?[\w.-]+\s*=\s*[^=]|^(?:(?i:{_KEY_WORD})|[A-Z]+_[A-Z_]+)\s*=",
    "a name and its value": rf"^[\w.-]+:(?:\s|$)|^(?i:{_KEY_WORD}):",
    "a header": r"^(?i:bearer)(?:\s|$)",
    "a part of a list": r"^(?:[-*]|\d+\.)(?:\s|$)|^[][{}]|^---$",
    "a comment without a #": r"^//(?:\s|$)",
    "an unmatched quote": r"""^["']|["']$""",
    "several keys": r"[,;]|^(?=\S*\s)(?:[^-_\d\s]*[-_\d]\S*(?:\s+|$))+$",
}
_MAX_KEY_CHARS = 8192  # no server on the way would pass a longer header


class NoKeyError(ValueError):
    """The file is empty or gone, as it may be while it is written anew."""


def read_keys(path: str, may_be_revoked: bool = False) -> list[bytes]:
    """Read a file's keys, or raise `ValueError`. With `may_be_revoked`, it may be all comments."""
    keys, problem = read_what_can_be(path)
    if problem is not None:
        raise problem
    if not (keys or may_be_revoked):
        raise ValueError(f"the key file {path} holds no key")
    return keys


def read_what_can_be(path: str) -> tuple[list[bytes], ValueError | None]:
    """Return the keys of the valid lines, and the first error. Raises if empty or unreadable."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except OSError as error:
        kind = NoKeyError if isinstance(error, FileNotFoundError) else ValueError
        raise kind(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the key file {path} is not UTF-8 text") from None
    if not any(map(str.strip, lines)):
        raise NoKeyError(f"the key file {path} holds no key")
    keys, problem = [], None
    for number, line in enumerate(lines, 1):
        try:
            keys += _key_in(line.strip())
        except ValueError as error:
            problem = problem or ValueError(f"line {number} of the key file {path} {error}")
    return keys, problem


def mistake_in(unquoted: str) -> str | None:
    """Name the mistake that a text looks like, or return None if it looks like one key."""
    return next((name for name, sign in _MISTAKES.items() if re.search(sign, unquoted)), None)


def _key_in(line: str) -> list[bytes]:
    if quoted := _QUOTED.fullmatch(line):
        if not (key := (quoted[1] or quoted[2] or "").strip()):
            raise ValueError("is an empty key")
    elif not (key := _COMMENT.split(line)[0].strip()):
        return []
    if len(key) > _MAX_KEY_CHARS:
        raise ValueError(f"is over {_MAX_KEY_CHARS} characters")
    if is_reference(key):
        raise ValueError(IS_A_NAME)
    if not quoted and (mistake := mistake_in(key)):
        raise ValueError(f"looks like {mistake}; write one key a line, in quotes if this is one")
    if not fits_a_header(key):
        raise ValueError("is not printable ASCII")
    return [key.encode()]
