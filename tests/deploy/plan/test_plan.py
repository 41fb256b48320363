"""`baton plan`, as people run it."""

import json
import random
import subprocess

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.plan import traces
from baton_deploy.plan.traffic import Traffic
from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Stepped
from baton_proxy.simulation.leaping import Leaping
from baton_proxy.simulation.profile import Profile
from bench.search import simulate
from tests.support.engines import BATON

COSTS = {
    "step_secs": 0.02,
    "stream_secs": 0.0004,
    "token_secs": 0.00015,
    "mixes_steps": False,
    "chunk_tokens": 128,
    "slots": 8,
    "cache_tokens": 1 << 20,
    "fetches": True,
}
RATE = ("--rate", "1", "--prompt-tokens", "100", "--answer-tokens", "10")


@pytest.fixture
def saved(tmp_path):
    def save(**changes):
        (file := tmp_path / "costs.json").write_text("\ufeff" + json.dumps(COSTS | changes))
        return "--costs", str(file)

    return save


def plan(*words):
    """In a process of its own, since it forks."""
    return subprocess.run([*BATON, "plan", *words], capture_output=True, text=True)


def share_met(layout, asks):
    results = simulate(Cluster(layout, Profile(**COSTS).costs(512), Targets()), asks)
    return sum(each.meets(Targets()) for each in results) / len(results)


def test_random_traffic_that_is_drawn_anew_needs_the_planned_engines(saved, tmp_path):
    sizes = ("--prompt-tokens", " 1000 - 3_000", "--answer-tokens", "'100'", "--requests", "600")
    done = plan(*saved(), "--rate", "4", *sizes, "--json", "--chart", str(tmp_path / "plan.SVG"))
    found, chance = json.loads(done.stdout), random.Random(7)
    assert done.returncode == 0 and "Simulating" in done.stderr
    assert "<svg" in (tmp_path / "plan.SVG").read_text()

    def drawn(rate):
        times = sorted(chance.uniform(0, 1200 / rate) for _ in range(1200))
        return [
            Ask(secs, tuple(range(8 * at, 8 * at + 6)), chance.randint(1000, 3000), 100)
            for at, secs in enumerate(times)
        ]

    engines, sizes = found["engines"], {each["engines"]: each for each in found["goodput"]}
    assert share_met(Layout(both=engines), drawn(4)) > 0.9
    assert share_met(Layout(both=engines - 1), drawn(4)) < 0.9
    row = sizes[engines]
    assert sizes[engines - 1]["baton"] < 4 <= row["baton"]
    split = Layout(row["prefill_engines"], engines - row["prefill_engines"])
    for layout, rate in ((Layout(both=engines), row["baton"]), (split, row["split"])):
        assert share_met(layout, drawn(0.9 * rate)) > 0.9 > share_met(layout, drawn(1.1 * rate))
    assert 0 < row["plain"] < row["baton"]


@pytest.mark.parametrize(
    ("limit", "prompt", "answer"),
    [("prefill", 4000, 4), ("decode", 50, 300), ("cache", 12_500, 10)],
)
def test_random_traffic_has_its_limit_named(saved, tmp_path, limit, prompt, answer):
    chance, rows = random.Random(0), []
    for at in range(300):
        row = {"timestamp": chance.uniform(0, 150_000), "input_length": prompt}
        if limit == "cache":  # 20 conversations, of which an engine keeps 8
            row["hash_ids"] = [*range(at % 20 << 8, (at % 20 << 8) + 24), -at - 1]
        rows.append(json.dumps(row | {"output_length": answer}))
    (file := tmp_path / "trace").write_text("\n".join(rows))
    words, costs = [str(file), "--first-token-target-ms", "3000"], {"cache_tokens": 110_000}
    text = " ".join(plan(*saved(**costs), *words, "--requests", "300").stdout.split())
    assert f"{limit} limits them" in text.lower() and "<- needed" in text, text


@pytest.mark.parametrize(
    ("costs", "advice"),
    [
        ({"step_secs": 0.3}, "misses the ITL target of 250 ms. More engines would not help. Try "),
        ({"token_secs": 0.02}, "misses the TTFT target of 2 s"),
    ],
)
def test_targets_that_no_fleet_meets_are_named_with_ones_that_it_can(saved, costs, advice):
    result = CliRunner().invoke(cli.main, ["plan", *saved(**costs), *RATE, "--json"])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["engines"]) == (1, None) and advice in found["problem"]
    better = found["problem"].removesuffix(".").split("Try ")[1].split()
    assert (
        plan(*saved(**costs), *RATE, *better, "--rate", "0.1", "--requests", "100").returncode == 0
    )


@pytest.mark.parametrize(
    ("words", "costs", "cause"),
    [
        ((), {}, "give either a file of traffic, or --rate"),
        (("log", "--prompt-tokens", "5"), {}, "give either"),
        (("log", "--rate", "5", "--scale", "2"), {}, "not both"),
        (("no-such-log",), {}, "no-such-log cannot be read: No such file"),
        ((".",), {}, "Is a directory"),
        ((*RATE, "--scale", "nan"), {}, "nan is not a number"),
        ((*RATE, "--prompt-tokens", "1,000"), {}, "not a number of tokens"),
        ((*RATE, "--prompt-tokens", "9-3"), {}, "not a number of tokens"),
        ((*RATE, "--chart", "plan.txt"), {}, ".png"),
        ((*RATE, "--rate", "1e6"), {}, "Not even 1,024 engines"),
        (RATE, {"context_tokens": 64}, "exceed the engines' 64 tokens"),
        (RATE, {"step_secs": 0}, "at `$.step_secs`"),
        (RATE, {"slot": 4}, "unknown field `slot`"),
        (RATE, {"format": 2}, "at `$.format`"),
        (RATE, None, "give a running proxy"),
        ((*RATE, "--proxy", "127.0.0.1:1"), None, "cannot be reached"),
    ],
)
def test_a_mistake_is_named(saved, words, costs, cause):
    words = ["plan", *words, *(() if costs is None else saved(**costs))]
    result = CliRunner().invoke(cli.main, words, catch_exceptions=False)
    assert result.exit_code and cause in " ".join(result.output.split())


@pytest.mark.parametrize("mixes", [False, True])
def test_an_engine_that_leaps_gives_the_times_of_one_that_steps(mixes):
    costs = Profile(**COSTS | {"mixes_steps": mixes}).costs()
    trace = traces.made_up(1.5, range(50, 2000), range(1, 300), 150)
    asks = Traffic(trace.rows, costs, 150).play(1, 0, 100, 1 << 20)

    def times(core):
        results = simulate(Cluster(Layout(1, 1), costs, Targets(), core), asks)
        return [secs for each in sorted(results) for secs in each[1:5]]

    assert times(Leaping) == pytest.approx(times(Stepped), abs=1e-6)
