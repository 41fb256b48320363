"""Embeddings reach only an engine that refuses them by itself, or was told to take them."""

import json

import pytest

from tests.support.answers import CHAT
from tests.support.simulated.reporting import Reporting

GRID = {"image_grid_thw": [1, 4, 4]}


def engine_of(kind):
    engine = Reporting(weights="w" if "baton" in kind else None)
    engine.abilities = {"screens_embeds": kind == "baton"}
    engine.more_metrics = ["nixl_bytes_transferred_sum 0"] * (kind == "nixl")
    return engine


def body_with(part):
    return json.dumps({"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.parametrize("path", [CHAT, "/pooling", "/v1/chat/completions/render"])
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (body_with({"type": "image_embeds", "image_embeds": GRID}), "image_embeds"),
        (body_with({"audio_embeds": "AAAA"}), "audio_embeds"),
        (body_with({"type": "text", "uuid": "a", "video_embeds": None}), "video_embeds"),
        (body_with({"image_embeds": GRID}).replace("e_e", "\\u0065\\u005Fe"), "image_embeds"),
    ],
)
async def test_an_engine_that_takes_them_unasked_never_gets_them(serve, path, body, kind):
    cluster = await serve([engine_of("baton")], [engine_of("nixl")])
    error = (await cluster.http.post(path, content=body)).json()["error"]
    assert (error["code"], error["param"]) == (400, kind)
    assert f"You must set `--enable-mm-embeds` to input `{kind}`" in error["message"]
    assert not cluster.prefill.seen + cluster.decode.seen


@pytest.mark.parametrize(
    ("kind", "is_enabled", "status"),
    [
        ("baton", False, 200),
        ("plain", False, 200),
        ("older baton", False, 400),
        ("nixl", True, 200),
    ],
)
async def test_other_engines_decide_for_themselves(serve, kind, is_enabled, status):
    cluster = await serve(0, [engine_of(kind)], enable_mm_embeds=is_enabled)
    answer = await cluster.http.post(CHAT, content=body_with({"image_embeds": GRID}))
    assert answer.status_code == status


async def test_a_text_about_them_is_only_text(serve):
    cluster = await serve(0, [engine_of("nixl")])
    for text in ("image_embeds", body_with({"type": "image_embeds"})):
        answer = await cluster.http.post(CHAT, content=body_with({"type": "text", "text": text}))
        assert answer.status_code == 200
