"""Describes the route /v1/responses and its stream events."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

from msgspec import Raw

from baton_proxy.dialects.dialect import Dialect, Emitted, Kind, Mark, Run, counts
from baton_proxy.dialects.route import Route
from baton_proxy.formats import loose_json
from baton_proxy.formats.body import Body
from baton_proxy.formats.events import Json
from baton_proxy.routing.unsplit import Unsplit

_ENDINGS = ("response.completed", "response.incomplete")
_ID_FIELDS = ("id", "item_id", "call_id")
# All that vLLM can run by itself, as a tool's type or as an MCP server's label. It only shows any
# other tool to the model, such as `web_search`.
_BUILT_IN_TOOLS = ("web_search_preview", "code_interpreter", "container")
_NAMES_ONE = re.compile(b'"(?:%b)"' % "|".join(_BUILT_IN_TOOLS).encode())
_STORED_PATH = re.compile(r"/v1/responses/[^/]+(/cancel|/input_items)?")


class ResponsesRoute(Route):
    limit_keys = ("max_output_tokens",)
    prompt_keys = ("instructions", "input", "tools")
    prefill_changes: ClassVar[Mapping[str, object]] = {"store": False}
    counts_prompt_last = True
    heeds_rank = False
    stores = True

    def plan(self, body: Body) -> Unsplit | None:
        if body.is_true("background"):
            return Unsplit.BACKGROUND
        if body.value("previous_response_id") is not None:
            return Unsplit.PREVIOUS_RESPONSE
        if body.value("truncation") not in (None, "disabled"):
            return Unsplit.TRUNCATION
        return Unsplit.BUILT_IN_TOOLS if self.runs_tools(body) else None

    def prompt_of_ids(self, ids: list[int]) -> dict[str, object]:
        return {**super().prompt_of_ids(ids), "store": False}  # it would lack the answer's start

    def runs_tools(self, body: Body) -> bool:
        if not _NAMES_ONE.search(body.fields.get("tools", b"")):
            return False
        if not isinstance(tools := body.value("tools"), list):
            return isinstance(tools, Raw)  # too many to look through
        kinds = (each for each in tools if isinstance(each, dict))
        return any(t.get("server_label", t.get("type")) in _BUILT_IN_TOOLS for t in kinds)


class StoredRoute(Route):
    """A call about an answer that an engine has stored."""

    stores = True

    def matches(self, path: str) -> bool:
        return _STORED_PATH.fullmatch(path) is not None


class Responses(Dialect):
    notable = re.compile(rb'"(?:response[\w.]*\.(?:done|completed|incomplete|failed)|error)"')
    output = re.compile(rb'"output_index"')
    can_resume = True
    drops_on_error = True

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._identity: Json = {}
        self._items: dict[int, Json] = {}  # as the client first saw them, by `output_index`
        self._renamed: dict[str, str] = {}
        self._next_number = 0
        self._text = io.StringIO()
        self._carried_text = ""
        self._has_item = False  # in the leg that continues the stream

    def classify(self, event: bytes, fields: Json) -> Kind:
        kind = fields.get("type", "error" if fields.get("error") else "")
        if kind in _ENDINGS:
            self.is_finished = (fields.get("response") or {}).get("status") != "cancelled"
            return Kind.LAST if self.is_finished else Kind.CUT_SHORT
        if kind in ("error", "response.failed"):
            return Kind.ERROR
        return Kind.CLOSING if kind.endswith(".done") else Kind.ORDINARY

    def error_event(self, error: bytes) -> bytes:
        # OpenAI's own event is flat, but its clients raise only for one that has an `error`.
        nested = loose_json.decode(error)
        flat = {"code": "server_error", "message": nested["error"]["message"], "param": None}
        return self.stamp({"type": "error", **flat, **nested})

    def parts(self, event: Json) -> Iterator[Run | Mark]:
        name = (event.get("type"), event.get("output_index"), event.get("content_index"))
        if isinstance(event.get("delta"), str):
            yield Run(0, name, event, "delta")
            if event.get("logprobs"):
                yield Run(0, (name, "logprobs"), event, "logprobs", is_exact=False)
        else:
            item = event.get("item") or {}
            yield Mark(0, name, (item.get("type"), item.get("name")))

    def remember(self, event: Json) -> None:
        self._next_number = event.get("sequence_number", self._next_number) + 1
        if event.get("type") == "response.created":
            kept = ("id", "created_at", "max_output_tokens")
            self._identity = {k: v for k, v in event["response"].items() if k in kept}
        elif event.get("type") == "response.output_item.added":
            self._items[event["output_index"]] = event["item"]
        elif event.get("type") == "response.output_text.delta":
            self._text.write(event["delta"])

    def took_prompt(self, event: Json, ids: list[int]) -> bool | None:
        return counts(((event.get("response") or {}).get("usage")), ids)

    def adopt(self, event: Json, is_continued: bool) -> list[Json]:
        if event.get("type") == "response.output_item.added":
            self._has_item = is_continued
            new, first = event["item"], self._items.get(event["output_index"], {})
            self._renamed.update((new[f], first[f]) for f in _ID_FIELDS if f in new and f in first)
        closers = []
        if response := event.get("response"):
            response.update(self._identity)
            if is_continued and event["type"] in _ENDINGS and not self._has_item and self._items:
                closers = self._close_item(response)
        for each in (*closers, event):
            self._rewrite(each, self._carried_text if is_continued else "")
        return [*closers, event]

    def stamp(self, event: Json) -> bytes:
        event["sequence_number"] = self._next_number
        self._next_number += 1
        return super().stamp(event)

    def emitted(self) -> Emitted | None:
        if any(item.get("type") != "message" for item in self._items.values()):
            return None
        self._carried_text = self._text.getvalue()
        return Emitted(self._carried_text)

    def _close_item(self, response: Json) -> list[Json]:
        """Return the events that close the client's open item, if a continuation had no output."""

        def part() -> Json:
            return {"annotations": [], "text": "", "type": "output_text", "logprobs": None}

        def item() -> Json:
            return {**self._items[0], "content": [part()], "status": "completed"}

        response["output"] = [item()]
        place = {"content_index": 0, "item_id": self._items[0]["id"], "output_index": 0}
        return [
            {**place, "logprobs": [], "text": "", "type": "response.output_text.done"},
            {**place, "part": part(), "type": "response.content_part.done"},
            {"item": item(), "output_index": 0, "type": "response.output_item.done"},
        ]

    def _rewrite(self, node: object, carried_text: str) -> None:
        """Give items the ids that the client knows, and prefix final texts with `carried_text`."""
        if isinstance(node, list):
            for child in node:
                self._rewrite(child, carried_text)
        elif isinstance(node, dict):
            for field in _ID_FIELDS:
                if isinstance(node.get(field), str):
                    node[field] = self._renamed.get(node[field], node[field])
            if node.get("type") in ("output_text", "response.output_text.done"):
                node["text"] = carried_text + node["text"]
            for field in ("response", "output", "item", "content", "part"):
                self._rewrite(node.get(field), carried_text)


ROUTES = [
    ResponsesRoute("/v1/responses", Responses),
    StoredRoute("/v1/responses/{id}", method=None, takes_json=False, needs_core=False),
]
