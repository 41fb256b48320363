"""A client's stream, which may outlive the engine that began it."""

import re
from collections.abc import Callable, Mapping, Sequence

from baton_connector.wire import output
from baton_connector.wire.traits import Generation
from baton_proxy.dialects.dialect import Emitted, Kind
from baton_proxy.dialects.route import Route
from baton_proxy.dialects.turns import is_text_only
from baton_proxy.formats import errors
from baton_proxy.formats.body import Body
from baton_proxy.formats.events import EVENT_END, Json, parse_event, split_events
from baton_proxy.formats.tickets import without_ticket
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.loop.pacing import Steps, at_once
from baton_proxy.streams import continuation
from baton_proxy.streams.splice import DivergedError, Splice
from baton_proxy.streams.transcript import Transcript
from baton_proxy.streams.usage import StreamUsage, tokens_per_event

_IDS = re.compile(rb'token_ids": ?\[')  # the prompt's too
_EVENTS_PER_STEP = 64


class Stream:
    def __init__(
        self, route: Route, body: Body, may_resume: bool, overrides: Mapping[str, object]
    ) -> None:
        """Set up a request's stream. `overrides` replace the client's fields in both legs."""
        self.dialect = dialect = route.dialect(body)
        self.is_asked_for = body.is_true("stream")
        self.has_begun = False
        self.is_over = False
        self.fault: Kind | None = None  # why the leg can go no further
        self.error_event = b""
        self.has_diverged = False
        self.generation: Generation | None = None  # of the engine that began it, if that says
        self._route = route
        self._body = body
        self._may_resume = may_resume
        self.transcript = Transcript() if dialect.notable else None
        self._splice: Splice | None = None
        self._held: list[bytes] = []
        self._was_continued = False
        self._was_seeded = True  # every engine that has decoded any of it honours seeds
        # Text does not tell which tokens made it, and a dead engine cannot be asked. So a leg asks
        # BatonConnector for them as it goes. Failing that, it asks vLLM, on the routes that can.
        self.may_be_told = (
            self.is_asked_for
            and may_resume
            and dialect.can_resume
            and not (dialect.has_several_choices or self._has_logprobs or route.runs_tools(body))
        )
        self._is_told = False  # the current leg has asked BatonConnector
        self._is_readmitted = False
        self.unshown_tokens = 0  # that it has told of, but that no event has shown
        self.hides_ids = (
            self.is_asked_for
            and may_resume
            and dialect.gives_token_ids
            and body.value("return_token_ids") in (None, False)
            and continuation.holds_no_state(body)
        )
        asks_for_usage = self.is_asked_for and dialect.counts_on_request and _lacks_usage(body)
        self.usage = StreamUsage(is_hidden=asks_for_usage)
        self.concealed = b""  # what the proxy has added to a leg's id
        self.overrides, self.may_add = overrides, True

    def additions(self, is_told: bool) -> dict[str, object]:
        """Return the fields that a decode leg adds to the client's request."""
        additions = dict(self.overrides)
        if self.hides_ids and not is_told:
            additions["return_token_ids"] = True
        if self.usage.is_hidden:
            additions["stream_options"] = {"include_usage": True}
        return additions

    def drop_additions(self) -> None:
        """Stop adding fields to the legs, so that an error quotes only the client's request."""
        self.hides_ids = self.usage.is_hidden = self.may_be_told = self.may_add = False
        self.overrides = {}

    @property
    def is_resumed(self) -> bool:
        return self._splice is not None

    @property
    def is_midway(self) -> bool:
        """Whether the client has all that the leg has given, and the answer is not finished."""
        return not (self._held or self.dialect.is_finished)

    @property
    def can_move(self) -> bool:
        """Whether the stream can move to another engine. A seeded one cannot: it would change."""
        body = self._body
        return (
            self._may_resume
            and (continuation.is_greedy(body) or not continuation.can_replay(body, True))
            and (self._is_told or (self.dialect.gives_token_ids and self._holds_no_state()))
        )

    @property
    def shows_tokens(self) -> bool:
        """Whether the client sees more of a token than its text."""
        return not self.hides_ids or self._has_logprobs

    @property
    def _has_logprobs(self) -> bool:
        return (logprobs := self._body.value("logprobs")) is not None and logprobs is not False

    @property
    def has_output(self) -> bool:
        """Whether the client has had output. It is known only after `catch_up`."""
        return self._splice is not None and self._splice.has_output

    def output_tokens(self) -> int:
        """Estimate the tokens so far. The first event has one, and others may have more."""
        if (events := self.usage.tokens) < 2 or self.transcript is None:
            return events + self.unshown_tokens
        sample = [
            each for each in self.transcript.last_events() if self.dialect.output.search(each)
        ]
        shown = 1 + round((events - 1) * tokens_per_event(sample[1:], self.dialect))
        return shown + self.unshown_tokens

    def begin_leg(
        self, counts: CacheCounts | None, honours_seeds: bool, fingerprint: str, is_told: bool
    ) -> None:
        """Reset for a new leg. The client is billed by the first leg's cache counts, which stay."""
        if self.usage.counts is None or not self.has_begun:
            self.usage.counts = counts
        self._was_seeded = honours_seeds and (self._was_seeded or not self.has_begun)
        self.fault, self.error_event, self._is_told = None, b"", is_told
        self._held.clear()
        self.dialect.begin_leg()
        self.usage.begin_leg(fingerprint)

    def feed(self, data: bytes) -> bytes:
        """Take complete events, or nothing at the leg's end, and return what the client gets."""
        if self._is_told:
            self.unshown_tokens += output.count_unshown(data)
        if self.dialect.notable is not None:
            skipped = self.dialect.ordinary_bytes(data) if not (self._held or self._splice) else 0
            if skipped < len(data) or not data:
                data = data[:skipped] + self._join(self._sift(data[skipped:]))
        return self.pass_on(data)

    def fault_in(self, events: bytes) -> bytes | None:
        """Return a finished leg's error event: empty if it was cut short, None if it succeeded."""
        dialect = self._route.dialect(self._body)
        for event in filter(dialect.is_notable, split_events(events)):
            kind = dialect.classify(event, parse_event(event) or {})
            if kind in (Kind.ERROR, Kind.CUT_SHORT):
                return event if kind is Kind.ERROR else b""
        return None if dialect.is_finished else b""

    def is_ordinary(self, events: bytes) -> bool:
        """Return whether `feed` would do no more with these events than `pass_on` does."""
        has_unshown = self._is_told and output.count_unshown(events)
        return not (self._held or self._splice or has_unshown or self.dialect.is_notable(events))

    def pass_on(self, data: bytes) -> bytes:
        if data:
            self.has_begun = True
            if self.transcript is not None and not self.is_over:
                self.transcript.add(data)
        if self._is_told:
            return self.conceal(output.without_ids(data))
        return self.conceal(_without_ids(data) if self.hides_ids else data)

    def conceal(self, data: bytes) -> bytes:
        return data.replace(self.concealed, b"") if self.concealed else data

    def ending_for(self, error: errors.ApiError) -> bytes:
        for event in self.transcript.last_events()[-4:] if self.transcript is not None else ():
            if (fields := parse_event(event)) is not None:
                self.dialect.remember(fields)  # an error event may have to be numbered
        return b"" if self.is_over else self.dialect.error_event(errors.as_json(error))

    # After a leg has failed: `catch_up`, and then the first that works of `replay`, `told_ids` with
    # `readmit`, and `emitted` with `carry_on`.

    def catch_up(self) -> Steps[None]:
        """Parse what the client has been sent, so that a later leg can be spliced onto it."""
        if self.transcript is not None and self.dialect.can_resume:
            self._splice = self._splice or Splice(self.dialect)
            for number, event in enumerate(self.transcript.take(), 1):
                self._splice.remember(event)
                if not number % _EVENTS_PER_STEP:
                    yield

    def replay(self, honours_seeds: bool) -> bool:
        """Prepare a replay, or return false. `honours_seeds` is true if any candidate does."""
        if (splice := self._resumable()) is None or self.has_diverged:
            return False
        can_replay = continuation.can_replay(self._body, honours_seeds and self._was_seeded)
        if self._was_continued or (splice.has_output and not can_replay):
            return False
        splice.begin_leg(is_continued=False)
        self._is_readmitted = False
        return True

    def told_ids(self) -> list[int]:
        """Return the ids of the answer so far, if an engine can be given them to go on from."""
        splice = self._resumable()
        return (
            splice.token_ids.tolist() if splice and splice.has_output and self.may_be_told else []
        )

    def rehearse(self) -> Callable[[Json], bool | None]:
        assert self._splice is not None
        return self._splice.rehearsal().has_caught_up

    def readmit(self, token_ids: Sequence[int]) -> None:
        """Prepare for a leg that streams these tokens again, and then goes on."""
        assert self._splice is not None
        self._is_readmitted = True
        self._splice.begin_leg(is_continued=False, earlier=token_ids)

    def emitted(self) -> Emitted | None:
        body = self._body
        if self._resumable() and self._holds_no_state():
            return self.dialect.emitted() if is_text_only(body) else None
        return None

    def continuation(self, prompt_ids: list[int], token_ids: list[int]) -> Body:
        """Return the body of a leg that continues from these tokens. The stream is unchanged."""
        ids = prompt_ids + token_ids
        return self._route.continue_from(self._body, ids, *self._share_limit(token_ids))

    def carry_on(self, token_ids: list[int]) -> None:
        """Prepare for a leg that continues from these output tokens."""
        assert self._splice is not None
        self.may_be_told = False  # its output would no longer be the whole answer
        self._was_continued, self.usage.carried = True, self._share_limit(token_ids)[0]
        self.dialect.go_on_from(token_ids)
        self._splice.begin_leg(is_continued=True)

    def _holds_no_state(self) -> bool:
        body, shows_ids = self._body, self.dialect.gives_token_ids
        is_plain = continuation.adds_no_state(self.generation, body, shows_ids)
        return is_plain and continuation.holds_no_state(body)

    def _share_limit(self, token_ids: list[int]) -> tuple[int, int | None]:
        """Split the token limit into the tokens already decoded and those that are left."""
        asked = self._route.token_limit(self._body) or self._route.default_limit
        if (limit := continuation.token_limit_on(self.generation, asked)) is None:
            return len(token_ids), None
        # Text that was tokenised anew can come to more tokens than made it.
        carried = min(len(token_ids), limit - 1)
        return carried, limit - carried

    def _sift(self, data: bytes) -> list[bytes]:
        """Return the events that the client may have now. An ending waits for the next event."""
        passed: list[bytes] = []
        for kind, event in map(self._read, split_events(data) or [b""]):
            if kind is Kind.ERROR or kind is Kind.CUT_SHORT:
                self.fault, self.error_event = kind, event if kind is Kind.ERROR else b""
                break
            self._held.append(event)
            if kind is not Kind.CLOSING and not event.startswith(b":"):
                passed += self._held
                self._held.clear()
            if kind is Kind.LAST:
                self.is_over = True
                break
        return passed

    def _read(self, event: bytes) -> tuple[Kind, bytes]:
        """Return an event's kind and what the client gets for it, parsing it at most once."""
        dialect, kind = self.dialect, Kind.ORDINARY
        if dialect.is_notable(event):
            fields = parse_event(event) or {}
            kind = dialect.classify(event, fields)
            if fields:
                shown = self.usage.take(without_ticket(event), fields, self._held)
                if shown is None and kind is Kind.CLOSING:
                    return kind, b""
                event = shown or event
        if kind is not Kind.LAST and not event.endswith(EVENT_END):  # the leg has ended
            return Kind.LAST if dialect.is_finished else Kind.CUT_SHORT, b""
        return kind, event

    def _join(self, events: list[bytes]) -> bytes:
        if self._splice is None:
            return b"".join(events)
        joined = b""
        try:
            for event in events:
                joined += self._splice.join(event)
        except DivergedError:
            self.has_diverged, self.is_over, self.fault = True, False, Kind.DIVERGED
            self.may_be_told &= not self._is_readmitted
        return joined

    def _resumable(self) -> Splice | None:
        """Return the splice if the stream may go on. One without output always may, as a retry."""
        at_once(self.catch_up())
        splice = self._splice
        if splice is None or self.transcript is None or not self.transcript.is_whole:
            return None
        return splice if self._may_resume or not splice.has_output else None


def _lacks_usage(body: Body) -> bool:
    """Return whether the client has not asked for usage. Invalid options are left to the engine."""
    if (options := body.value("stream_options")) is None:
        return True
    return (
        isinstance(options, dict)
        and options.get("include_usage") in (None, False)
        and options.get("continuous_usage_stats") in (None, False, True)
    )


def _without_ids(events: bytes) -> bytes:
    """Replace each list of token ids with null. `partition` finds its end far faster than `re`."""
    first, *rest = _IDS.split(events)
    return b'token_ids":null'.join([first, *[part.partition(b"]")[2] for part in rest]])
