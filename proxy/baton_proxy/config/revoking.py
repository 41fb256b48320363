"""Finds the keys that a settings file has dropped, even if the rest of it cannot be used."""

import re
from collections.abc import Iterator
from pathlib import Path

from baton_proxy.config.variables import fill_in_all
from baton_proxy.settings import Settings

_COMMENT = re.compile(r"(?:^|\s)#.*", re.MULTILINE)


def dropped(settings: Settings, old_text: str, text: str, only_comments: bool) -> frozenset[str]:
    """Return the keys and key files that `text` comments out or, unless `only_comments`, omits."""
    before, now = (fill_in_all(_COMMENT.sub("", each)) for each in (old_text, text))
    whole, folder = fill_in_all(text), Path(settings.config).expanduser().absolute().parent
    found = set()
    for value in _keys_and_paths(settings):
        written = value.removeprefix(f"{folder}/").removeprefix(f"{Path.home()}/")
        is_in = re.compile(rf"(?<![\w-]){re.escape(written)}(?![\w.-])").search
        if is_in(before) and not is_in(now) and (is_in(whole) or not only_comments):
            found.add(value)
    return frozenset(found)


def _keys_and_paths(settings: Settings) -> Iterator[str]:
    names = {"api_key", "api_key_file", "admin_key", "admin_key_file"} - settings.overrides
    values = [getattr(settings, name) for name in names]
    values += [value for team in settings.teams for value in (team.api_key, team.api_key_file)]
    for value in filter(None, values):
        yield from value if isinstance(value, tuple) else (value,)
