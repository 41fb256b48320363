"""The interface to a route's stream events. The base class passes every event on unparsed."""

import re
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from baton_proxy.formats import loose_json
from baton_proxy.formats.body import Body
from baton_proxy.formats.events import DONE, EVENT_END, Json
from baton_proxy.formats.usage import prompt_count


class Kind(Enum):
    ORDINARY = auto()
    # Says that the answer, or a part of it, is over. It is held until the next event bears it out,
    # so that the client never has an ending that a resumed stream would have to take back.
    CLOSING = auto()
    LAST = auto()
    ERROR = auto()  # the engine's own report of its failure
    CUT_SHORT = auto()  # an ending that no finish reason came before
    DIVERGED = auto()  # of a replay: not what the client was sent


class Run(NamedTuple):
    """A piece of text or of a list that grows from event to event, found at `holder[field]`."""

    choice: int
    name: Hashable
    holder: Json
    field: str
    is_exact: bool = True  # whether a replay must repeat it; log-probabilities wobble


class Mark(NamedTuple):
    """A value that a stream sends once. A replay must repeat it, and its `fields` are dropped."""

    choice: int
    name: Hashable
    value: object = None
    holder: Json | None = None
    fields: tuple[str, ...] = ()


class Emitted(NamedTuple):
    """The output that a client has had. Without token ids, the text has to be tokenised."""

    text: str
    prompt_ids: list[int] | None = None
    token_ids: list[int] | None = None
    prompt_count: int | None = None
    last_event_tokens: int = 0
    has_loose_tokens: bool = False  # some have been sent after those, which gave no text yet
    may_lag: bool = False  # a parser holds back what could be the start of a marker


def counts(usage: Json | None, ids: list[int]) -> bool | None:
    """Return whether `usage` counts a prompt as long as `ids`, or None if it counts no prompt."""
    count = prompt_count(usage) if isinstance(usage, dict) else 0
    return count == len(ids) if count else None


class Dialect:
    """Interprets a route's events. One instance follows one stream through all of its legs."""

    # A chunk without a match, or `[DONE]`, is all ordinary events, and is passed on unparsed. All
    # branches should begin alike: `re` is then several times faster.
    notable: re.Pattern[bytes] | None = None
    # A match shows that the model has begun to answer, and so that the ticket is spent.
    output = re.compile(rb"^data:", re.MULTILINE)
    can_resume = False
    gives_token_ids = False
    counts_on_request = False  # its usage comes only with `stream_options.include_usage`
    has_several_choices = False
    drops_on_error = False  # whether a live engine breaks the connection when a request fails

    def __init__(self, body: Body) -> None:
        self.is_finished = False

    def begin_leg(self) -> None:
        self.is_finished = False

    def is_notable(self, data: bytes) -> bool:
        notable = self.notable
        return notable is not None and (bool(notable.search(data)) or data.rfind(b"[DONE]") >= 0)

    def ordinary_bytes(self, data: bytes) -> int:
        """Return the size of the complete events that come before the first notable one."""
        found = self.notable.search(data) if self.notable else None
        end = found.start() if found else len(data)
        done = data.rfind(b"[DONE]", 0, end)
        last = data.rfind(EVENT_END, 0, end if done < 0 else done)
        return last + len(EVENT_END) if last >= 0 else 0

    def classify(self, event: bytes, fields: Json) -> Kind:
        """Return an event's kind. `fields` is its parsed data, or empty if that is no object."""
        return Kind.ORDINARY

    def error_event(self, error: bytes) -> bytes:
        """Return the events with which vLLM ends a stream that fails after its status is sent."""
        return b"data: %b\n\n%b" % (error, DONE)

    # The rest is used only after an engine has died, or as it leaves.

    def parts(self, event: Json) -> Iterator[Run | Mark]:
        yield from ()

    def remember(self, event: Json) -> None:
        """Take note of an event that the client has been sent."""

    def took_prompt(self, event: Json, ids: list[int]) -> bool | None:
        """Return whether the engine took `ids` as its prompt, or None if the event does not say."""
        return None

    def adopt(self, event: Json, is_continued: bool) -> list[Json]:
        """Rewrite a later leg's event for the client's stream, after any that must precede it."""
        return [event]

    def stamp(self, event: Json) -> bytes:
        """Serialise an event that is about to be sent."""
        name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
        return b"%bdata: %b\n\n" % (name, loose_json.encode(event))

    def emitted(self) -> Emitted | None:
        """Return the output that the client has had, or None unless it is all plain text."""
        return None

    def go_on_from(self, token_ids: list[int]) -> None:
        """Record that the next leg's prompt ends with these output tokens."""
