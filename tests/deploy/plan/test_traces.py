"""What `baton plan` reads, and how it plays that."""

import gzip
import json
import statistics
from itertools import pairwise

import msgspec
import pytest

from baton_deploy.plan import traces
from baton_deploy.plan.traffic import Traffic, TrafficError
from baton_proxy.simulation.engine import Costs
from baton_proxy.telemetry.access import Record

COSTS = Costs(True, 0.01, 0.001, 0.0001, 2048, 16, 0.0, 0.0, block_tokens=128)
AMPLE = 1 << 40
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:17:03.9799600,4808,10
2023-11-16 18:17:05.4799600,110,27
"""


@pytest.fixture
def read(tmp_path):
    def read(*contents, models=(), name="traffic"):
        paths = [tmp_path / f"{at}{name}" for at in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return traces.read(paths, models)

    return read


def sizes(trace):
    return [(row.tokens, row.known_tokens, row.answer_tokens) for row in trace.rows]


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def mooncake(secs, tokens, ids=None):
    row = {"timestamp": 1000 * secs, "input_length": tokens, "output_length": 9}
    return row | ({"hash_ids": ids} if ids else {})


def logged(secs, prompt, cached=0, output=50, **fields):
    counts = {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": output}
    fields = {"secs": 1.0, "model": "m", "first_token_secs": 0.1, **counts, **fields}
    return msgspec.json.encode(Record("/v1/completions", "c", 1e9 + secs, **fields)).decode() + "\n"


@pytest.mark.parametrize(
    "saved",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n") + "\r\n",
        AZURE.lower().replace(",", ", "),
        AZURE.replace(",", ";"),
        AZURE.replace(",", "\t").replace("Tokens", " tokens"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in AZURE.splitlines()),
        "GeneratedTokens,TIMESTAMP,ContextTokens\n10,100.0,4808\n27,101.5,110",
    ],
)
def test_azures_trace_is_read_however_it_was_saved(read, saved):
    first, second = (trace := read(saved)).rows
    assert (sizes(trace), trace.notes) == ([(4808, 0, 10), (110, 0, 27)], [])
    assert second.secs - first.secs == pytest.approx(1.5)


def test_mooncakes_prefixes_are_known_only_from_hashes(read):
    rows = [(0, 1500, [0, 1, 2]), (5, 2100, [0, 1, 7, 8, 9]), (2, 600, [0, 4])]
    assert sizes(read(lines(*(mooncake(*row) for row in rows)))) == [
        (1500, 0, 9),
        (600, 512, 9),
        (2100, 1024, 9),
    ]
    bare = gzip.compress(lines(*(mooncake(*row[:2]) for row in rows)).encode())
    assert [row.known_tokens for row in read(bare, name=".GZ").rows] == [0, 0, 0]


def test_each_of_wekas_conversations_is_an_agent_with_ids_of_its_own(read):
    turns = [
        {"t": 10 * at, "in": 640 * (at + 2), "out": 5, "hash_runs": [[1, 10 * (at + 2)]]}
        for at in range(4)
    ]
    helper = {"t": 31, "requests": [{"t": 1, "in": 700, "out": 7, "hash_runs": [[90, 99]]}]}
    conversation = {"block_size": 64, "tool_tokens": 128, "requests": [*turns, helper]}
    later = sizes(read(lines(conversation, conversation)))[20:]
    assert {*later} == {
        (1280, 128, 5),
        (1920, 1280, 5),
        (2560, 1920, 5),
        (3200, 2560, 5),
        (700, 128, 7),
    }
    assert len(later) == pytest.approx(2 * 5 * 3600 / 62 - 20, abs=10)


def test_logs_are_read_among_other_lines_and_behind_prefixes(read):
    first = (
        '2027-01-03 INFO listening on http://0.0.0.0:8000\n{"level": "info"}\nlistening {oops\n'
        f"proxy-1  | {logged(0, 100)}{logged(2, None, None, None, refusal='overload')}"
    ).encode() + b"\xff\xfe\n"
    second = f"[pod/baton/proxy] {logged(1, 300)}{logged(3, 400, model='other')}"
    trace = read(first, second + logged(4, 500)[:60], models=["m"])
    assert sizes(trace) == [(100, 0, 50), (300, 0, 50)]
    cut, refused, others = trace.notes
    assert "line 3" in cut and "for 1 request that" in refused and others.endswith(": other.")


def test_a_log_shows_conversations_by_their_cached_tokens(read):
    turns = [(0, 9000, 1024), (1, 5000, 1024), (10, 9500, 8960), (11, 5600, 4992), (20, 9900, 9472)]
    trace = read("".join(logged(*each) for each in turns))
    assert [row.known_tokens for row in trace.rows] == [cached for *_, cached in turns]
    a, b, *later = (row.session for row in trace.rows)
    assert (later, a != b) == ([a, b, a], True)
    asks = Traffic(trace.rows, COSTS, 100).play(1, 0, 21, AMPLE)
    assert asks[2].blocks[:70] == asks[0].blocks[:70]
    assert len({*asks[0].blocks} & {*asks[1].blocks}) == 1024 // 128
    assert [ask.known_tokens for ask in asks] == [1024, 0, 0, 0, 0]  # from before the log began


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("# Notes\nNo trace.", "begins with '# Notes'"),
        (b"\x89PNG\r\n\x1a\n\0\0", "as UTF-8 text"),
        (AZURE.encode("utf-16"), "as UTF-8 text"),
        ("time,tokens\n1,2\n", "begins with 'time,tokens'"),
        (lines(mooncake(0, -5)), "line 1: Expected `int` >= 0 - at `$.input_length`"),
        (lines({"input_length": 5}), "missing required field `timestamp`"),
        (json.dumps([mooncake(0, 5), mooncake(1, 5)]), "line 1: JSON is malformed"),
        (AZURE.splitlines()[0] + "\nyesterday,1,1\n", "line 2: Invalid RFC3339"),
        (AZURE + '1,"4,808",1\n' * 6, "6 lines that cannot be read. The first is line 4: '4,808'"),
        (AZURE + "1,4,808,1\n" * 6, "line 4: it has 4 cells, and the header 3"),
        (logged(0, None, None, None), "none of the requests has counts"),
        (logged(0, 5) + lines(mooncake(0, 5)), "mixes several formats"),
    ],
)
def test_a_file_that_is_no_trace_gets_its_cause(read, content, cause):
    with pytest.raises(TrafficError) as raised:
        read(content)
    assert cause in str(raised.value)


@pytest.mark.parametrize(("count", "cause"), [(1, "only one request"), (5, "at the same moment")])
def test_traffic_without_a_rate_is_refused(read, count, cause):
    with pytest.raises(TrafficError, match=cause):
        Traffic(read(lines(*[mooncake(3, 100)] * count)).rows, COSTS, 100)


def test_a_long_trace_is_planned_by_its_busy_hours(read):
    times = [*range(0, 5000, 10), *range(5000, 5500), *range(5500, 9000, 10)]
    traffic = Traffic(read(lines(*(mooncake(at, 100) for at in times))).rows, COSTS, 100)
    assert (len(traffic.rows), traffic.rate) == (100, pytest.approx(1))


@pytest.mark.parametrize("scale", [0.5, 1, 2.5])
def test_more_traffic_has_more_conversations_at_their_own_pace(read, scale):
    rows = [
        mooncake(20 * turn + user / 10, 512 * (turn + 3), [0, *range(user << 8, (user << 8) + 20)])
        for user in range(1, 201)
        for turn in range(10)
    ]
    traffic = Traffic(read(lines(*rows)).rows, COSTS, 5000)
    asks, users = traffic.play(scale, 0, 100, AMPLE), {}
    for ask in asks:
        users.setdefault(ask.blocks[5], []).append(ask.secs)
    assert len(asks) == pytest.approx(1000 * scale, rel=0.12)
    pauses = [later - earlier for times in users.values() for earlier, later in pairwise(times)]
    assert statistics.median(pauses) == pytest.approx(20)


def test_a_prefix_from_an_unplayed_part_is_cached_only_if_the_caches_would_keep_it(read):
    rows = [
        mooncake(60 * turn + user, 5120, [user, *range(user << 8, (user << 8) + 9)])
        for user in range(1, 61)
        for turn in range(4)
    ]
    traffic = Traffic(read(lines(*rows)).rows, COSTS, 5000)
    for cache_tokens, known in ((4 * 60 * 5120, 5119), (60 * 5120 // 2, 0)):
        assert {ask.known_tokens for ask in traffic.play(1, 70, 110, cache_tokens)} == {known}
