"""Real engines of the newest CPU build of vLLM, with each other and beside one of 0.30."""

import contextlib

import pytest

from tests.support import releases
from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    SPLIT_ROUTES,
    assert_alike,
    observe,
    request_for,
)
from tests.support.deployed.checking import problems, report
from tests.support.engines import STORY, proxy, started
from tests.support.real.cable import Cable
from tests.support.real.models import WINDOW, save_model
from tests.support.real.pools import STAGED, Engines, Pair, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]

EDGE = WINDOW + 127  # where a window begins with a block, and the last token does not cross


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A plain one, two of Baton's, and one of Baton's on the older release."""
    folder = tmp_path_factory.mktemp("newest")
    model = save_model(folder / "model", "sliding")
    with Engines(folder) as stack:
        older = stack.baton("older", model)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in releases.variables(releases.NEWEST_ENGINE).items():
                patch.setenv(name, value)
            newest = [stack.plain(model), stack.baton("a", model), stack.baton("b", model, *STAGED)]
        ready(older, *newest)
        versions = [each.http.get("/version").json()["version"][:6] for each in (older, *newest)]
        assert versions == ["0.30.0", *[releases.NEWEST_ENGINE.partition("==")[2]] * 3]
        yield *newest, older


def test_kv_crosses_both_ways_and_between_releases(engines):
    plain, direct, staged, older = engines
    for prefill, decode in [(direct, staged), (staged, direct), (older, direct), (direct, older)]:
        Pair(plain, prefill, decode).check_crosses((2, 129, EDGE, 700), stops_early=[EDGE])
        Pair(plain, prefill, decode).check_fetches(held=700, length=900, fetched=640)


def test_a_request_for_the_prompts_logits_is_recomputed(engines):
    pair = Pair(*engines[:3])
    assert pair.split(pair.fresh(100), prompt_logprobs=0).recomputes(reason="needs_logits") == 1


def test_through_the_proxy_every_route_is_a_plain_engines_and_the_check_passes(engines, tmp_path):
    plain, prefill, decode, _ = engines
    with contextlib.ExitStack() as stack:
        front = started(stack, proxy(tmp_path / "proxy.log", prefill, decode))
        for number, path in enumerate(SPLIT_ROUTES * 2):
            body = request_for(path, plain.model, f"{number} {STORY}", limit=6, stream=number > 3)
            with Pair(plain, prefill, decode).watch() as work:
                answer = front.http.post(path, json=body)
            assert_alike(observe(answer), observe(plain.http.post(path, json=body)))
            assert (work.loaded > 0, work.recomputes()) == (True, 0)
        assert not problems(report(front.url))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_broken_stream_is_continued(engines, tmp_path, path):
    plain, prefill, decode, _ = engines
    body = request_for(path, plain.model, STORY, limit=10, stream=True)
    body |= {"temperature": 1, "top_p": 1e-6, "return_prompt_text": path == CHAT}
    with contextlib.ExitStack() as stack:
        cable = stack.enter_context(contextlib.closing(Cable(decode)))
        flags = ("--decode", decode.url, "--decode-policy", "round_robin")
        front = started(stack, proxy(tmp_path / "proxy.log", prefill, cable, *flags))
        until(lambda: front.metrics()("baton_engine_healthy") == 3, limit_secs=120)
        cable.events_left = 2
        while cable.events_left is not None:  # until it is the cable's turn
            answer = front.http.post(path, json=body)
        assert front.metrics()("baton_stream_resumes_total", how="continued") == 1
    assert_alike(observe(answer), observe(plain.http.post(path, json=body)))
