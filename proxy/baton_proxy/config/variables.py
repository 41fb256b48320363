"""Fills in `${NAME}` in the settings file, after parsing, so that it cannot add a setting."""

import os
import re

from baton_connector.wire.references import is_reference

_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_MARKED = re.compile("\ue000(\\w+)\ue001")  # Unicode's private-use characters
_BARE = re.compile(r"\$[A-Za-z_(]")


def mark(text: str) -> str:
    """Replace the braces of each `${NAME}`, which YAML would take for syntax inside {} or []."""
    return _REFERENCE.sub("\ue000\\1\ue001", text)


def unmark(marked: str) -> str:
    return _MARKED.sub(r"${\1}", marked)


def fill_in(marked: str, is_key: bool) -> str:
    """Fill in a value's variables, or raise a `ValueError` that quotes none. A key may hold a $."""
    rest = _MARKED.sub("x", marked)
    if is_reference(rest) or (not is_key and _BARE.search(rest)):
        raise ValueError("it looks like a variable; only the spelling ${NAME} is filled in")
    if unset := next((name for name in _MARKED.findall(marked) if not _value(name)), None):
        raise ValueError(f"the variable {unset} is not set, or is empty")
    return _MARKED.sub(lambda found: _value(found[1]), marked)


def fill_in_all(text: str) -> str:
    """Fill in every variable of a text without any check, so that the text can be searched."""
    return _REFERENCE.sub(lambda found: _value(found[1]), text)


def _value(name: str) -> str:
    return os.environ.get(name, "").removeprefix("\ufeff").strip()
