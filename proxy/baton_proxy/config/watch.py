"""Reloads the settings file when it changes. An invalid one only revokes the keys it drops."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable

from baton_proxy.config.file import (
    ConfigError,
    KeylessError,
    OpenDoorError,
    key_of,
    load,
    read_text,
)
from baton_proxy.config.revoking import dropped
from baton_proxy.fleet.discovery.sources import can_find_engines
from baton_proxy.server.keys import GRACE_SECS, Keys
from baton_proxy.settings import SETTINGS, Settings

logger = logging.getLogger(__name__)

_LOOK_SECS = 0.25
_RETRY_LOOKS = 4  # a refused file may name a key file that has yet to be written
_FIXED = [each.name for each in SETTINGS if each.metadata["restart"]]


class ConfigWatch:
    def __init__(
        self, settings: Settings, keys: Keys, apply: Callable[[Settings, Keys], None]
    ) -> None:
        self.problem = ""  # why the proxy does not run as the file says
        self._settings, self._keys, self._apply = settings, keys, apply
        self._good_text = self._look() if settings.config else ""
        self._changed_at = 0.0
        self._revoked: frozenset[str] = frozenset()  # since the last valid file
        self._given = {name: getattr(settings, name) for name in settings.overrides}
        self._is_asked = self._is_refused = False

    def ask(self) -> None:
        """Request a reload, even if the file is unchanged. This is safe in a signal handler."""
        self._is_asked = True

    async def run(self) -> None:
        """Poll the file, and load it once two polls agree, so that it is not half written."""
        taken: str | None = None
        seen: str | None = None
        looks = 0
        while self._settings.config:
            before, seen, looks = seen, await asyncio.to_thread(self._look), looks + 1
            self._changed_at = self._changed_at if seen == before else time.monotonic()
            is_due = seen != taken or (self._is_refused and not looks % _RETRY_LOOKS)
            if self._is_asked or (is_due and seen == before):
                taken, was_asked, self._is_asked = seen, self._is_asked, False
                await self._reload(seen, was_asked)
            await asyncio.sleep(_LOOK_SECS)

    def _look(self) -> str:
        try:
            return read_text(self._settings.config)
        except ConfigError:
            return ""

    async def _reload(self, text: str, was_asked: bool) -> None:
        path, self._is_refused = self._settings.config, False
        try:
            settings, keys, waiting = await asyncio.to_thread(self._prepare, text or None)
        except ValueError as error:
            problem, self._is_refused = f"{error}. The last good settings stay", True
            is_meant = isinstance(error, KeylessError) and bool(text.strip())
            is_meant &= time.monotonic() - self._changed_at > GRACE_SECS
            self._revoked |= dropped(self._settings, self._good_text, text, not is_meant)
            self._keys.withhold(self._revoked)
            problem += ", less the keys that the file has dropped" if self._revoked else ""
        else:
            self._good_text, self._revoked = text, frozenset()
            if was_asked or settings != self._settings:
                self._apply(settings, keys)
                self._settings = settings
                logger.info("%s was read again, and is in force", path)
            self._keys.withhold(self._revoked)
            names = ", ".join(map(key_of, waiting))
            problem = names and f"{path}: a change of {names} needs a restart; the rest is in force"
        if problem and (was_asked or problem != self.problem):
            logger.warning("%s", problem)
        self.problem = problem

    def _prepare(self, text: str | None) -> tuple[Settings, Keys, list[str]]:
        """Return the settings to run with, their keys, and the changes that need a restart."""
        old = self._settings
        opening = KeylessError(f"{old.config} has no client key; opening the proxy needs a restart")
        try:
            new = load(old.config, self._given, text)
        except OpenDoorError as error:
            raise (opening if self._keys.guards_clients else error) from None
        waiting = [name for name in _FIXED if getattr(new, name) != getattr(old, name)]
        new = dataclasses.replace(new, **{name: getattr(old, name) for name in waiting})
        if not (keys := Keys(new)).guards_clients and self._keys.guards_clients:
            raise opening
        if can_find_engines(old) and not can_find_engines(new):
            raise ConfigError(f"{old.config} names no engine")
        return new, keys, waiting
