"""Joins a later leg's events to what the client already has.

Engines merge tokens into events as their load dictates, so a replay is compared with the first run
by content, and an event that straddles the break is cut in two.
"""

import copy
from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence

from baton_connector.wire.output import ids_in, without_ids
from baton_proxy.dialects.dialect import Dialect, Mark, Run
from baton_proxy.formats.events import Json, parse_event

_Key = tuple[int, Hashable]


class DivergedError(Exception):
    """A replay has said something other than what the client was sent."""


class Splice:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._runs: defaultdict[_Key, array[int]] = defaultdict(lambda: array("I"))
        self._marks: dict[_Key, object] = {}
        self._ahead: dict[_Key, int] = {}  # how much of each run the leg has yet to repeat
        self._is_continued = False
        # Of the client's answer, as far as engines have told them, and of the current leg's.
        self.token_ids = self._leg_ids = array("q")

    @property
    def has_output(self) -> bool:
        return bool(self._runs)

    def remember(self, sent: bytes) -> None:
        self.token_ids.extend(ids_in(sent))
        if (event := parse_event(sent)) is None:
            return
        self._dialect.remember(event)
        for part in self._dialect.parts(event):
            if isinstance(part, Run):
                self._runs[part.choice, part.name] += _units(part)
            else:
                self._marks[part.choice, part.name] = part.value

    def begin_leg(self, is_continued: bool, earlier: Sequence[int] = ()) -> None:
        """Expect a leg that goes on, or one that starts again and is given `earlier` tokens."""
        self._is_continued, self._leg_ids = is_continued, array("q", earlier)
        self._ahead = {} if is_continued else {key: len(run) for key, run in self._runs.items()}

    def join(self, event: bytes) -> bytes:
        """Return what the client should get for this event, which may be nothing."""
        self._leg_ids.extend(ids_in(event))
        if (fields := parse_event(event)) is None or fields.get("error"):
            return without_ids(event)
        adopted = self._dialect.adopt(fields, self._is_continued)
        if news := b"".join(self._dialect.stamp(each) for each in adopted if self._trim(each)):
            self.token_ids = self._leg_ids
        return news

    def rehearsal(self) -> "Splice":
        """Return a copy on which to try `has_caught_up` with a leg that may yet be dropped."""
        (trial := copy.copy(self)).begin_leg(is_continued=False)
        return trial

    def has_caught_up(self, event: Json) -> bool | None:
        """Return true once a leg has repeated all that the client has, or false if it differs."""
        try:
            self._trim(event)
        except DivergedError:
            return False
        return None if any(self._ahead.values()) else True

    def _trim(self, event: Json) -> bool:
        """Remove from an event what the client already has, and return whether anything is left."""
        parts = list(self._dialect.parts(event))
        news = [p for p in parts if (self._trim_run(p) if isinstance(p, Run) else self._is_new(p))]
        # A replay that goes on, or ends, while it still owes text has left that text out.
        choices = {part.choice for part in news if isinstance(part, Mark) or part.is_exact}
        if any(left and choice in choices for (choice, _), left in self._ahead.items()):
            raise DivergedError
        return bool(news) or not (parts or any(self._ahead.values()))

    def _trim_run(self, run: Run) -> bool:
        key, value = (run.choice, run.name), run.holder[run.field]
        if left := self._ahead.get(key, 0):
            at = len(self._runs[key]) - left
            sent = self._runs[key][at : at + len(value)]
            if run.is_exact and sent != _units(run)[: len(sent)]:
                raise DivergedError
            self._ahead[key] = left - len(sent)
            run.holder[run.field] = value[len(sent) :]
        return bool(run.holder[run.field])

    def _is_new(self, mark: Mark) -> bool:
        if (mark.choice, mark.name) not in self._marks:
            return True
        if self._marks[mark.choice, mark.name] != mark.value:
            raise DivergedError
        if mark.holder is not None:
            for field in mark.fields:
                mark.holder.pop(field, None)
        return False


def _units(run: Run) -> "array[int]":
    """Return a number for each character or item, in an array, which the collector skips."""
    value = run.holder[run.field]
    if isinstance(value, str):
        return array("I", value.encode("utf-32-le", "surrogatepass"))
    return array("I", value if run.is_exact else [0] * len(value))
