"""Describes Anthropic's route /v1/messages and its stream events."""

import io
import re
from collections.abc import Iterator

from baton_proxy.dialects import turns
from baton_proxy.dialects.dialect import Dialect, Emitted, Kind, Mark, Run, counts
from baton_proxy.dialects.route import Question, Route
from baton_proxy.formats import errors, loose_json
from baton_proxy.formats.body import Body
from baton_proxy.formats.events import Json
from baton_proxy.formats.usage import prompt_count
from baton_proxy.routing.prompt import Prompt
from baton_proxy.routing.unsplit import Unsplit

_ERROR_TYPES = {
    **dict.fromkeys((400, 415, 422), "invalid_request_error"),
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicRoute(Route):
    def in_own_shape(self, error: errors.ApiError) -> errors.ApiError:
        fields = loose_json.decode(error.body)["error"]
        usual = "api_error" if error.status >= 500 else fields["type"]  # as vLLM names a 404
        inner = {"type": _ERROR_TYPES.get(error.status, usual), "message": fields["message"]}
        error.body = loose_json.encode({"type": "error", "error": inner})
        return error


class MessagesRoute(AnthropicRoute):
    limit_keys = ("max_tokens",)
    prompt_keys = ("system", "messages", "tools")
    takes_priority = takes_media = False

    def plan(self, body: Body) -> Unsplit | None:
        return None

    def read_prompt(self, body: Body) -> Prompt:
        return turns.read_prompt(body, self.prompt_keys, drops_billing=True)

    def for_counting(self, body: Body) -> Question:
        return Question("/v1/messages/count_tokens", "input_tokens", body.splice({}))


class Messages(Dialect):
    notable = re.compile(rb'"(?:message_\w+|content_block_stop|signature_delta|error)"')
    output = re.compile(rb'"content_block_')
    can_resume = True

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._text = io.StringIO()
        self._prompt_count: int | None = None
        self._is_plain = True
        self._has_block = False  # in the leg that continues the stream

    def classify(self, event: bytes, fields: Json) -> Kind:
        delta = fields.get("delta") or {}
        match fields.get("type"):
            case "error":
                return Kind.ERROR
            case "message_delta":
                # vLLM calls a request that failed before its first token an "end_turn".
                has_output = (fields.get("usage") or {}).get("output_tokens") != 0
                self.is_finished = has_output and delta.get("stop_reason") is not None
                return Kind.CLOSING if self.is_finished else Kind.CUT_SHORT
            case "message_stop":
                return Kind.LAST if self.is_finished else Kind.CUT_SHORT
            case "content_block_stop":
                return Kind.CLOSING
        return Kind.CLOSING if "signature" in delta else Kind.ORDINARY

    def error_event(self, error: bytes) -> bytes:
        return self.stamp({"type": "error", **loose_json.decode(error)})

    def parts(self, event: Json) -> Iterator[Run | Mark]:
        kind, index, delta = event.get("type"), event.get("index"), event.get("delta") or {}
        if kind == "content_block_delta" and "signature" not in delta:
            for field in ("text", "thinking", "partial_json"):
                if delta.get(field):
                    yield Run(0, (index, field), delta, field)
        else:
            block = event.get("content_block") or {}
            yield Mark(0, (kind, index), (block.get("type"), block.get("name")))

    def remember(self, event: Json) -> None:
        if event.get("type") == "message_start":
            self._prompt_count = prompt_count(event["message"].get("usage") or {})
        elif block := event.get("content_block"):
            self._is_plain &= block.get("type") == "text"
        self._text.write((event.get("delta") or {}).get("text") or "")

    def took_prompt(self, event: Json, ids: list[int]) -> bool | None:
        return counts((event.get("message") or event).get("usage"), ids)

    def adopt(self, event: Json, is_continued: bool) -> list[Json]:
        if is_continued:
            self._has_block |= event.get("type") == "content_block_start"
            if event.get("type") == "message_delta" and not self._has_block:
                return [{"type": "content_block_stop", "index": 0}, event]
        return [event]

    def emitted(self) -> Emitted | None:
        text = self._text.getvalue()
        return Emitted(text, prompt_count=self._prompt_count) if self._is_plain else None


ROUTES = [MessagesRoute("/v1/messages", Messages, keeps_salt_from=(0, 29))]
