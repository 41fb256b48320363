"""An event that fits the mould of the one before passes exactly as if it had been searched."""

import json
import random

import pytest

from baton_proxy.dialects.table import ROUTES
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats.body import Body
from baton_proxy.streams import pump
from baton_proxy.streams.stream import Stream
from baton_proxy.streams.template import NO_TEMPLATE
from baton_proxy.teams.team import Teams
from baton_proxy.telemetry.histogram import Histogram
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.timeline import Timeline
from baton_proxy.upstream.endpoint import Endpoint

HEAD = {"id": "x-1", "created": 1, "model": "m"}
NULLS = {"logprobs": None, "finish_reason": None, "stop_reason": None}
TEXTS = ["", " a", "é", "12,", '"', "\\", "\n\n", "[DONE]", "error", '"token_ids":[1]', '"},']
ENDINGS = [
    {"finish_reason": "stop"},
    {"finish_reason": "abort"},
    {"logprobs": {"content": [{"token": "a", "bytes": [97]}]}},
    {"kv_transfer_params": {"a": 1}},
    {"token_ids": None},
]


def data(fields, is_spaced, name=b""):
    separators = (", ", ": ") if is_spaced else (",", ":")
    text = json.dumps(fields, separators=separators, ensure_ascii=False)
    return b"%bdata: %b\n\n" % (name, text.encode())


def chat(text, ids, more, is_spaced):
    choice = {"index": 0, "delta": {"content": text}, **NULLS, "token_ids": ids, **more}
    return data({**HEAD, "choices": [choice]}, is_spaced)


def completion(text, ids, more, is_spaced):
    choice = {"index": 0, "text": text, **NULLS, "prompt_token_ids": None, "token_ids": ids, **more}
    return data({**HEAD, "choices": [choice], "usage": None}, is_spaced)


def message(text, ids, more, is_spaced):
    fields = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
    if more:
        return data({"type": "content_block_stop", "index": 0}, is_spaced)
    return data({**fields, "index": 0}, is_spaced, b"event: content_block_delta\n")


EVENTS = {"/v1/chat/completions": chat, "/v1/completions": completion, "/v1/messages": message}
METRICS = Metrics(Fleet(), Teams())


def relay(path, pieces, **fields):
    """What the client gets for each piece, and all that a resume would rest on."""
    body = Body(json.dumps({"stream": True, **fields}).encode())
    stream, gaps = Stream(ROUTES[path], body, True, {}), Histogram([1])
    timeline = Timeline(METRICS, None)
    one = pump.Pump(Endpoint("a:1"), stream, timeline, gaps, lambda: timeline.note_first_token(0))
    passed = [one.feed(piece) for piece in [*pieces, b""] if not one.is_done]
    return passed, list(stream.transcript.take()), stream.fault


@pytest.mark.parametrize("shows_ids", [False, True])
@pytest.mark.parametrize("path", EVENTS)
def test_a_template_changes_nothing(path, shows_ids, monkeypatch):
    rng, streams = random.Random(1), []
    for _ in range(150):
        is_spaced, pieces = rng.random() < 0.3, []
        for _ in range(30):
            text = rng.choice(TEXTS) if rng.random() < 0.4 else " word"
            ids = [rng.randrange(10**5) for _ in range(rng.choice([1, 1, 0, 3]))]
            more = rng.choice(ENDINGS) if rng.random() < 0.05 else {}
            event = EVENTS[path](text, ids, more, is_spaced)
            cut = rng.randrange(1, len(event))
            shapes = [[event], [event * 2], [event[:cut], event[cut:]], [b": ping\n\n" + event]]
            shapes.append([event + event[:cut], event[cut:]])
            pieces += rng.choices(shapes, [12, 1, 1, 1, 1])[0]
            if "finish_reason" in more:
                break
        streams.append(pieces)
    templated = [relay(path, pieces, return_token_ids=shows_ids) for pieces in streams]
    monkeypatch.setattr(pump, "template_of", lambda event, passed: NO_TEMPLATE)
    for pieces, result in zip(streams, templated, strict=True):
        assert result == relay(path, pieces, return_token_ids=shows_ids)


@pytest.mark.parametrize("is_spaced", [False, True])
@pytest.mark.parametrize("path", EVENTS)
def test_only_the_first_tokens_of_a_stream_are_searched(path, is_spaced, monkeypatch):
    searched, is_ordinary = [], Stream.is_ordinary
    monkeypatch.setattr(Stream, "is_ordinary", lambda s, e: searched.append(e) or is_ordinary(s, e))
    events = [EVENTS[path](f" word{n}", [n, 7], {}, is_spaced) for n in range(20)]
    passed, transcript, _ = relay(path, events)
    assert (searched, transcript) == ([events[1]], events)
    assert all(b" word%d" % n in passed[n] and b"7]" not in passed[n] for n in range(20))
