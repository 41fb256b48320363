"""What routing takes a prompt to be, and what it believes that engines have cached."""

import json
import random

import pytest

from baton_connector.wire.traits import Traits
from baton_proxy.dialects.table import ROUTES
from baton_proxy.dialects.turns import read_prompt
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.report import Report
from baton_proxy.formats.body import Body
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.prefixes.index import PrefixIndex

TEXT = "Ein langer Text über Flüsse. " * 400
SYSTEM, USER = {"role": "system", "content": TEXT}, {"role": "user", "content": "Why?"}


def keys(**fields):
    return read_prompt(Body(json.dumps(fields).encode())).keys


def prompt(seed, size=40_000, tail=b""):
    text = random.Random(seed).randbytes(size) + tail
    return Prompt(text, tokens=len(text) // 4)


def engine(**report):
    made = Engine("engine:8000", Role.PREFILL)
    if report:
        made.work.note(Report(**report), own_legs=0)
    return made


class Index(PrefixIndex):
    def __init__(self):
        super().__init__()
        self.engines = set()

    def serve(self, holder, prompt, is_computed=True):
        """Return what the engine was known to have of the prompt."""
        self.engines.add(holder)
        visit = self.add(holder, prompt, is_home=True, now=0)
        if is_computed:
            visit.computed_bytes = prompt.size
        self.end(holder, prompt, visit, output=0, now=0)
        return visit.known

    def find(self, prompt):
        return super().find(prompt, self.engines)


@pytest.mark.parametrize(("hit_tokens", "cached"), [(0, 0), (512, 512), (128, 640)])
def test_a_shared_prompt_shorter_than_a_block_counts_where_parts_of_blocks_hit(hit_tokens, cached):
    index, one = Index(), engine(block_tokens=1024, traits=Traits({}, hit_tokens=hit_tokens))
    index.serve(one, prompt(1, 2800, b"a question"))
    assert index.find(prompt(1, 2800, b"another one"))[one].cached == cached


def test_one_conversation_is_one_prompt_on_every_route_and_in_every_spelling():
    chat = keys(messages=[SYSTEM, USER])
    parts = [{"text": "Why?", "type": "input_text"}]
    assert keys(system=TEXT, messages=[USER]) == chat
    assert keys(system=[{"type": "text", "text": TEXT}], messages=[USER], max_tokens=3) == chat
    assert keys(instructions=TEXT, input="Why?") == chat
    assert keys(input=[SYSTEM, {"content": parts, "role": "user"}]) == chat
    spaced = json.dumps({"messages": [SYSTEM, USER]}, indent=2, ensure_ascii=False).encode()
    assert read_prompt(Body(b"\xef\xbb\xbf" + spaced)).keys == chat
    assert keys(prompt=[TEXT]) == keys(prompt=TEXT)
    assert keys(prompt=[[5, 6, 7]]) == read_prompt(Body(b'{"prompt":[5,6,\n7]}')).keys


@pytest.mark.parametrize(
    "other",
    [
        {"model": "adapter"},
        {"cache_salt": "tenant"},
        {"chat_template_kwargs": {"thinking": True}},
        {"tools": [{"type": "function"}]},
    ],
)
def test_prompts_that_an_engine_keeps_apart_share_no_key(other):
    base = {"model": "base", "messages": [SYSTEM]}
    assert not set(keys(**base)) & set(keys(**{**base, **other}))


def route_keys(path, **fields):
    return ROUTES[path].read_prompt(Body(json.dumps(fields).encode())).keys


def test_what_vllm_drops_from_a_prompt_does_not_count():
    def claude_code(number):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        marker = {"cache_control": {"type": "ephemeral"}} if number else {}
        call = {"type": "tool_use", "id": "a", "name": "f", "input": {}, **marker}
        turns = [{"role": "system", "content": [billing]}, {"role": "assistant", "content": [call]}]
        system, tools = [billing, {"type": "text", "text": TEXT}], [{"name": "f", **marker}]
        return route_keys("/v1/messages", system=system, messages=turns, tools=tools)

    assert claude_code(0) == claude_code(1)
    chat = route_keys("/v1/chat/completions", messages=[USER])
    assert route_keys("/v1/chat/completions", messages=[USER], system=TEXT, prompt="a") == chat
    assert route_keys("/v1/completions", prompt="a", messages=[USER]) == keys(prompt="a")


def test_an_image_counts_by_its_content_and_not_its_size():
    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": data}}
        body = {"messages": [{"role": "user", "content": [image]}]}
        return read_prompt(Body(json.dumps(body).encode()))

    assert with_image("a" * 10**6).size == with_image("b").size
    assert with_image("a").keys == with_image("a").keys != with_image("b").keys


@pytest.mark.parametrize(
    "data",
    [
        b"{}",
        b'{"prompt": ""}',
        b'{"prompt": [1, "a", null]}',
        b'{"messages": 7, "system": {"a": NaN}}',
        b'{"messages": [null, [], {"role": 1, "content": [3, {"type": 4}]}]}',
        b'{"messages": [{"role": "\\ud800", "content": [{"x": "\\ud800"}]}], "model": "\\ud800"}',
        b'{"input": {"a": 1e999, "b": 123456789012345678901234567890}, "cache_salt": []}',
        b'{"tools": [%b]}' % (b"9" * 5000),
    ],
)
def test_only_the_engine_judges_a_strange_prompt(data):
    assert read_prompt(Body(data)).keys


def test_a_body_of_countless_values_is_not_parsed(monkeypatch):
    body = Body(b'{"chat_template_kwargs": [%b0], "messages": [%b0]}' % ((b"{}," * 200_000,) * 2))
    monkeypatch.delattr("baton_proxy.formats.loose_json.decode")
    assert read_prompt(body).size > 600_000


@pytest.mark.parametrize("size", [600, 3000, 40_000, 400_000])
def test_another_question_about_the_same_text_lacks_little(size):
    index, holder = Index(), engine()
    index.serve(holder, prompt(0, size, b"Who?" * 20))
    assert 15 <= index.find(prompt(0, size, b"Why?" * 15))[holder].missing <= 15 + 128 / 4 + 10
    longer = index.find(prompt(0, size, bytes(50_000)))[holder]
    assert size / 4 - 1100 <= longer.cached <= size / 4
    assert index.find(prompt(1, size)) == {}


def test_only_whole_blocks_count_as_cached():
    index, holder = Index(), engine(block_tokens=1024)
    index.serve(holder, prompt(0, 8000))
    hit = index.find(prompt(0, 8000))[holder]
    assert (hit.cached, hit.missing) == (1024, 976)


def test_each_engine_is_found_with_its_own_longest_prefix():
    index, short, long = Index(), engine(), engine()
    index.serve(short, prompt(0, 8000, bytes(9000)))
    index.serve(long, prompt(0, 8000, b"x" * 9000))
    hits = index.find(prompt(0, 8000, b"x" * 9000))
    assert hits[short].cached <= 2000 < 4200 < hits[long].cached
    index.forget(long)
    assert list(index.find(prompt(0, 8000, b"x" * 9000))) == [short]


def test_a_prefix_ages_out_of_a_cache_of_known_size_by_anyones_traffic():
    index, holder = Index(), engine(cache_tokens=35_000)
    for seed in range(4):
        index.serve(holder, prompt(seed))
    assert [bool(index.find(prompt(seed))) for seed in range(4)] == [False, True, True, True]
    holder.work.note(Report(cache_tokens=35_000, stored_tokens=36_000), own_legs=0)
    assert not index.find(prompt(3))


def test_an_engine_without_a_prefix_cache_has_nothing():
    index, holder = Index(), engine(caches_prefixes=False)
    index.serve(holder, prompt(0))
    assert not index.find(prompt(0))


def test_cached_counts_teach_how_far_back_a_cache_reaches():
    index, holder = Index(), engine()
    for seed in range(20):
        index.serve(holder, prompt(seed))
    assert index.find(prompt(0))
    for seed in range(1, 9):  # it has lost these, and so all that are older
        index.correct(holder, index.serve(holder, prompt(seed)), cached_tokens=0)
    assert not index.find(prompt(0))
    assert index.find(prompt(19))
    index.correct(holder, index.serve(holder, prompt(0)), cached_tokens=9984)
    assert index.find(prompt(9))


def test_a_prompt_that_was_not_computed_is_taken_back():
    index, holder, failed = Index(), engine(), prompt(0, tail=bytes(40_000))
    index.serve(holder, prompt(0))
    before = index.find(failed)[holder]
    index.serve(holder, failed, is_computed=False)
    assert index.find(failed)[holder].cached == before.cached


def test_a_prefix_ages_by_conversations_that_are_only_used_again():
    index, holder = Index(), engine(cache_tokens=45_000)
    for seed in (1, 2, 3, 0):
        index.serve(holder, prompt(seed))
    for seed in (1, 2, 3):  # these store nothing new, but are now evicted after it
        index.serve(holder, prompt(seed))
    assert index.find(prompt(0))[holder].age == pytest.approx(40_000, rel=0.01)
    index.serve(holder, prompt(4))
    assert [bool(index.find(prompt(seed))) for seed in range(5)] == [False] + [True] * 4


def test_a_conversation_that_is_used_many_times_ages_the_others_once():
    index, holder = Index(), engine(cache_tokens=25_000)
    for seed in (0, *[1] * 100):
        index.serve(holder, prompt(seed))
    assert index.find(prompt(0))[holder].age == pytest.approx(20_000, rel=0.01)


def test_the_index_is_bounded_and_a_busy_engine_takes_only_its_share():
    index, quiet, busy = Index(), engine(), engine()
    index.serve(quiet, prompt("kept"))
    for seed in range(1000):
        index.serve(busy, prompt(seed))
    assert len(index) == len(index._holders) == 16_384 + len(prompt("kept").keys)
    assert quiet in index.find(prompt("kept"))
    assert busy in index.find(prompt(999))
    index.forget(busy)
    index.forget(quiet)
    assert len(index) == len(index._holders) == 0


def test_a_prompt_ages_from_its_end_and_running_ones_count_as_newer():
    index, holder = PrefixIndex(), engine(cache_tokens=25_000)
    slow, quick = prompt("slow"), prompt("quick")
    visits = [index.add(holder, each, True, 0) for each in (slow, quick)]
    for visit in visits:
        visit.computed_bytes = visit.size
    index.end(holder, quick, visits[1], 0, 1)
    index.end(holder, slow, visits[0], 0, 2)
    index.add(holder, prompt("running"), True, 3)
    assert [bool(index.find(each, [holder])) for each in (slow, quick)] == [True, False]
