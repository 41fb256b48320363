"""What a client makes of an answer, less what differs between any two runs.

It shares no code with the proxy's own reading of streams, so that it can judge that.
"""

import json

import pytest

TOLERANCE = 1e-4  # batching and chunking reorder float32 sums, by about 0.00001
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SPLIT_ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)

_RANDOM = {"id", "item_id", "call_id", "created", "created_at", "system_fingerprint", "signature"}
_GROWING = {"text", "content", "reasoning", "thinking", "partial_json", "arguments", "delta"}


def request_for(path, model, text="Hi", limit=3, **fields):
    """One greedy request, in the words of any of the four routes."""
    turns = [{"role": "user", "content": text}]
    own = {
        CHAT: {"messages": turns, "max_tokens": limit},
        COMPLETIONS: {"prompt": text, "max_tokens": limit},
        MESSAGES: {"messages": turns, "max_tokens": limit},
        RESPONSES: {"input": text, "max_output_tokens": limit},
    }[path]
    if fields.get("stream") and path in (CHAT, COMPLETIONS):
        own["stream_options"] = {"include_usage": True}
    return {"model": model, **own, "temperature": 0, **fields}


def events_of(text):
    """Each event's data, parsed. `[DONE]` stays a string."""
    assert text.endswith("\n\n")
    events = []
    for block in text.split("\n\n")[:-1]:
        lines = dict(line.split(": ", 1) for line in block.split("\n"))
        if "data" in lines:
            events.append(data if (data := lines["data"]) == "[DONE]" else json.loads(data))
            assert lines.get("event") == (None if data == "[DONE]" else events[-1].get("type"))
    return events


def text_of(events):
    def pieces(event):
        for choice in event.get("choices", ()):
            yield choice.get("text") or choice.get("delta", {}).get("content") or ""
        if event.get("type") == "content_block_delta":
            yield event["delta"].get("text", "")
        if event.get("type") == "response.output_text.delta":
            yield event["delta"]

    return "".join(piece for event in events if event != "[DONE]" for piece in pieces(event))


def fold(events):
    """A stream, whichever way its tokens were grouped into events. Checks its ids on the way."""
    objects = [event for event in events if event != "[DONE]"]
    answers = [event.get("response") or event for event in objects]
    for key in ("id", "created", "created_at"):
        assert len({answer[key] for answer in answers if key in answer}) <= 1
    items = [
        (e["output_index"], e.get("item_id") or e["item"]["id"])
        for e in objects
        if "output_index" in e
    ]
    assert len(set(items)) == len(dict(items))
    numbers = [event.pop("sequence_number") for event in objects if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    choices, others = {}, []
    for event in events:
        if event != "[DONE]" and event.get("choices"):
            for choice in event.pop("choices"):
                so_far = choices.setdefault(choice["index"], {})
                assert not so_far.get("finish_reason"), "a choice goes on after its finish"
                assert not ("role" in so_far.get("delta", ()) and "role" in choice["delta"])
                _merge(so_far, {**choice, "event": event})
        elif "delta" in event and others and _place(others[-1]) == _place(event):
            _merge(others[-1], event)
        else:
            others.append(event)
    return {"choices": choices, "others": others}


def _place(event):
    return [event.get(key) for key in ("type", "index", "output_index", "content_index")]


def _merge(so_far, more):
    for key, value in more.items():
        if so_far.get(key) is None:
            so_far[key] = value
        elif key == "tool_calls":
            for call in value:
                if call["index"] < len(so_far[key]):
                    _merge(so_far[key][call["index"]], call)
                else:
                    so_far[key].append(call)
        elif isinstance(value, dict):
            _merge(so_far[key], value)
        elif isinstance(value, list) or (key in _GROWING and isinstance(value, str)):
            so_far[key] += value
        elif value is not None:
            so_far[key] = value


def observe(response):
    kind = response.headers["content-type"]
    if kind.startswith("text/event-stream"):
        content = fold(events_of(response.text))
    else:
        content = response.json() if kind == "application/json" else response.text
    return {"status": response.status_code, "type": kind, "content": _steady(content)}


def assert_alike(ours, theirs):
    assert ours == _roughly(theirs)


def _steady(value):
    if isinstance(value, dict):
        return {key: "*" if key in _RANDOM else _steady(item) for key, item in value.items()}
    return [_steady(item) for item in value] if isinstance(value, list) else value


def _roughly(value):
    if isinstance(value, dict):
        return {key: _roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_roughly(item) for item in value]
    return pytest.approx(value, abs=TOLERANCE) if isinstance(value, float) else value
