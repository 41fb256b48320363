"""Converts label selectors, as people type them, to the form that Kubernetes takes."""

import re
from collections.abc import Iterable

_NAME = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}"
# Spaces separate as commas do: vllm-router takes them, and a variable is split at both.
_TERM = re.compile(
    rf"""(?P<key>{_KEY})
    (?: \s*(?P<sign>==?|!=) (?:\s*(?P<value>{_NAME}))?
      | \s+(?P<word>in|notin) \s*\(\s*(?P<values>{_NAME}(?:[\s,]+{_NAME})*)\s*\)
    ) (?:[\s,]+|$)""",
    re.VERBOSE | re.ASCII,
)


def read_selector(parts: Iterable[str]) -> str:
    """Join `parts` into one selector that requires them all. Raises `ValueError` if invalid."""
    text = " ".join(parts).strip(", \t\r\n")
    terms: set[str] = set()
    required: dict[str, str] = {}
    while text or not terms:
        if (term := _TERM.match(text)) is None:
            raise ValueError(f"{text!r} is not a label; write it like role=prefill")
        key, value, text = term["key"], term["value"] or "", text[term.end() :]
        if term["word"]:
            values = ",".join(term["values"].replace(",", " ").split())
            terms.add(f"{key} {term['word']} ({values})")
        elif term["sign"] == "!=":
            terms.add(f"{key}!={value}")
        elif (first := required.setdefault(key, value)) != value:
            raise ValueError(
                f"no pod has both {key}={first} and {key}={value}; for either, write "
                f"'{key} in ({first},{value})'"
            )
        else:
            terms.add(f"{key}={value}")
    return ",".join(sorted(terms))
