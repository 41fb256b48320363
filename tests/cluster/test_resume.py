"""Streams from real engines, broken at a chosen event. `test_deaths.py` breaks the engines."""

import contextlib

import pytest

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    SPLIT_ROUTES,
    assert_alike,
    events_of,
    observe,
    request_for,
    text_of,
)
from tests.support.engines import STORY, proxy
from tests.support.real.cable import Cable
from tests.support.waiting import until

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def ask_broken(cluster, tmp_path_factory):
    """The decode engine is listed twice, so it takes over from itself with a new ticket."""
    log = tmp_path_factory.mktemp("resume") / "proxy.log"
    with contextlib.ExitStack() as stack:
        cable = stack.enter_context(contextlib.closing(Cable(cluster.decode)))
        flags = ("--decode", cluster.decode.url, "--decode-policy", "round_robin")
        front = stack.enter_context(contextlib.closing(proxy(log, cluster.prefill, cable, *flags)))
        front.wait_until_ready()

        def resumes(how):
            return front.metrics()("baton_stream_resumes_total", how=how)

        def ask(path, body, events, how):
            until(lambda: front.metrics()("baton_engine_healthy") == 3, limit_secs=120)
            before, cable.events_left = resumes(how), events
            while cable.events_left is not None:  # until it is the cable's turn
                response = front.http.post(path, json=body)
            assert resumes(how) == before + 1
            return response

        yield ask


@pytest.mark.parametrize("path", SPLIT_ROUTES)
@pytest.mark.parametrize("how", ["replayed", "continued"])
def test_a_broken_stream_equals_an_unbroken_one(cluster, ask_broken, path, how):
    body = request_for(path, cluster.plain.model, STORY, limit=10, stream=True)
    body |= {CHAT: {"logprobs": True}, COMPLETIONS: {"logprobs": 0}}.get(path, {})
    if how == "continued":  # to the proxy this is sampling, yet only one token can be drawn
        body |= {"temperature": 1, "top_p": 1e-6}
    response = ask_broken(path, body, 6, how)
    assert_alike(observe(response), observe(cluster.plain.http.post(path, json=body)))


def test_seeded_choices_with_penalties_are_replayed(cluster, ask_broken):
    fields = {"n": 2, "seed": 3, "temperature": 1, "presence_penalty": 1, "stop": ["never"]}
    body = request_for(CHAT, cluster.plain.model, STORY, limit=8, stream=True, **fields)
    response = ask_broken(CHAT, body, 7, "replayed")
    assert_alike(observe(response), observe(cluster.plain.http.post(CHAT, json=body)))


def test_a_sampled_stream_with_state_ends_in_an_error(cluster, ask_broken):
    fields = {"temperature": 1, "top_p": 1e-6, "frequency_penalty": 1}
    body = request_for(CHAT, cluster.plain.model, STORY, limit=8, stream=True, **fields)
    *sent, error, done = events_of(ask_broken(CHAT, body, 3, "failed").text)
    assert text_of(sent)
    assert (error["error"]["code"], done) == (502, "[DONE]")
