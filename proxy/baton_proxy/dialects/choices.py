"""Interprets the stream events that /v1/chat/completions and /v1/completions share."""

import io
import re
from array import array
from collections.abc import Iterator

from baton_proxy.dialects.dialect import Dialect, Emitted, Kind, Mark, Run
from baton_proxy.dialects.turns import prompts
from baton_proxy.formats.body import Body
from baton_proxy.formats.events import Json

_ANY_EVENT = re.compile(rb"data:")
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_text", "prompt_logprobs")


class Choices(Dialect):
    notable = re.compile(rb'"(?:finish_reason": ?"|usage": ?\{|error": ?[{"]|kv_transfer_params")')
    output = re.compile(rb'"(?:text|content|reasoning\w*)": ?"[^"]|"tool_calls"|"token_ids": ?\[')
    can_resume = True
    gives_token_ids = True
    counts_on_request = True

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        if body.value("n") not in (None, 1) or len(prompts(body)) > 1:
            self.notable = _ANY_EVENT  # every choice that begins must be seen to finish
            self.has_several_choices = True
        self._unfinished: set[int] = set()
        self._identity: Json = {}
        self._prompt_ids: list[int] | None = None
        # Flat, since an object for each token would give the collector seconds of work.
        self._text, self._token_ids = io.StringIO(), array("q")
        self._whole_tokens = self._last_event_tokens = 0  # up to the last event with text
        self._is_plain, self._has_deltas = True, False
        self._carried_chars = 0

    def begin_leg(self) -> None:
        super().begin_leg()
        self._unfinished.clear()

    def classify(self, event: bytes, fields: Json) -> Kind:
        if not fields:
            if b"[DONE]" not in event:
                return Kind.ORDINARY
            return Kind.LAST if self.is_finished else Kind.CUT_SHORT
        if error := fields.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            self.is_finished = isinstance(code, int) and code < 500  # the client's own mistake
            return Kind.CLOSING if self.is_finished else Kind.ERROR
        if not (choices := fields.get("choices")):
            if fields.get("usage") is None:
                return Kind.ORDINARY
            return Kind.CLOSING if self.is_finished else Kind.CUT_SHORT
        kind = Kind.ORDINARY
        for choice in choices:
            if (reason := choice.get("finish_reason")) in ("abort", "error"):
                return Kind.CUT_SHORT
            if reason:
                self._unfinished.discard(choice.get("index", 0))
                kind = Kind.CLOSING
            else:
                self._unfinished.add(choice.get("index", 0))
        self.is_finished = kind is Kind.CLOSING and not self._unfinished
        return kind

    def parts(self, event: Json) -> Iterator[Run | Mark]:
        for choice in event.get("choices") or ():
            index, delta = choice.get("index", 0), choice.get("delta") or {}
            if "role" in delta:
                yield Mark(index, "role", None, delta, ("role",))
            for holder, field in ((choice, "text"), *((delta, name) for name in _TEXT_FIELDS)):
                if holder.get(field):
                    yield Run(index, field, holder, field)
            for call in delta.get("tool_calls") or ():
                yield from _parts_of_call(index, call)
            if choice.get("token_ids"):
                yield Run(index, "token_ids", choice, "token_ids")
            for field, values in (choice.get("logprobs") or {}).items():
                if values:
                    yield Run(index, ("logprobs", field), choice["logprobs"], field, is_exact=False)
            if choice.get("finish_reason"):
                yield Mark(index, "finish", choice["finish_reason"], choice, ("finish_reason",))

    def remember(self, event: Json) -> None:
        self._identity = self._identity or {k: event[k] for k in ("id", "created") if k in event}
        for choice in event.get("choices") or ():
            given = event.get("prompt_token_ids") or choice.get("prompt_token_ids")
            self._prompt_ids = self._prompt_ids or given
            delta = choice.get("delta") or {}
            text, token_ids = choice.get("text") or delta.get("content"), choice.get("token_ids")
            is_parsed = any(delta[field] for field in delta.keys() - {"role", "content"})
            if is_parsed or (text and not token_ids):
                self._is_plain = False
            self._has_deltas |= bool(delta)
            self._token_ids.extend(token_ids or ())
            if text:
                self._text.write(text)
                self._whole_tokens = len(self._token_ids)
                self._last_event_tokens = len(token_ids or ())

    def took_prompt(self, event: Json, ids: list[int]) -> bool | None:
        if not (choices := event.get("choices")):
            return None
        return ids in (event.get("prompt_token_ids"), choices[0].get("prompt_token_ids"))

    def adopt(self, event: Json, is_continued: bool) -> list[Json]:
        event.update(self._identity)
        choices = event.get("choices") or ()
        if is_continued:  # its prompt is not the client's
            for holder in (event, *choices):
                holder.update((field, None) for field in _PROMPT_FIELDS if field in holder)
            for choice in choices:
                if offsets := (choice.get("logprobs") or {}).get("text_offset"):
                    offsets[:] = [offset + self._carried_chars for offset in offsets]
        return [event]

    def emitted(self) -> Emitted | None:
        if not self._is_plain or not self._prompt_ids:
            return None
        # Tokens that gave no text yet are half a character, which a new engine could not finish.
        return Emitted(
            self._text.getvalue(),
            self._prompt_ids,
            self._token_ids[: self._whole_tokens].tolist(),
            last_event_tokens=self._last_event_tokens,
            has_loose_tokens=len(self._token_ids) > self._whole_tokens,
            may_lag=self._has_deltas,
        )

    def go_on_from(self, token_ids: list[int]) -> None:
        del self._token_ids[len(token_ids) :]
        self._whole_tokens, self._carried_chars = len(token_ids), self._text.tell()


def _parts_of_call(index: int, call: Json) -> Iterator[Run | Mark]:
    number, function = call.get("index"), call.get("function") or {}
    if call.get("id"):
        yield Mark(index, ("call", number), None, call, ("id", "type"))
    if function.get("name"):
        yield Mark(index, ("name", number), function["name"], function, ("name",))
    if function.get("arguments"):
        yield Run(index, ("arguments", number), function, "arguments")
