"""How the time that some work takes is learnt."""

import random
from operator import mul

import pytest

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.scheduler.estimates.curve import Curve
from baton_proxy.scheduler.estimates.latency import Latency
from baton_proxy.scheduler.rank import Rank

TRUTH = 0.05, 1e-4  # a fixed cost, and a token's
SIZES = 20, 700, 5000, 20_000


def secs_of(terms, tokens):
    return sum(map(mul, terms, (1, tokens)))


def teach(curve, count, slower=1.0):
    chance = random.Random(0)
    for _ in range(count):
        tokens = 10 * 2000 ** chance.random()
        curve.note((1, tokens), slower * secs_of(TRUTH, tokens) * chance.gauss(1, 0.03))
    return curve


def ratios(curve):
    return [secs_of(curve.secs, tokens) / secs_of(TRUTH, tokens) for tokens in SIZES]


@pytest.mark.parametrize("off", [(100, 100), (0.01, 0.01), (100, 0.01), (0.01, 100)], ids=str)
def test_an_estimate_converges_from_a_guess_that_is_a_hundred_times_off(off):
    curve = teach(Curve(*map(mul, TRUTH, off)), 400)
    assert ratios(curve) == pytest.approx([1] * 4, rel=0.05)


@pytest.mark.parametrize("tokens", SIZES)
@pytest.mark.parametrize("secs", [0, 300])
def test_one_odd_sample_hardly_moves_a_learnt_estimate(tokens, secs):
    before = ratios(curve := teach(Curve(*TRUTH), 50))
    curve.note((1, tokens), secs)
    assert ratios(curve) == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("slower", [0.2, 5])
def test_a_lasting_change_is_followed(slower):
    curve = teach(teach(Curve(*TRUTH), 200), 100, slower)
    assert ratios(curve) == pytest.approx([slower] * 4, rel=0.05)


def paces(*timings):
    """Return how slow engines of one kind look, once they have taken turns at one prompt."""
    latency = Latency()
    ranks = [Rank(Engine("e:1", Role.PREFILL), latency) for _ in timings]
    for _ in range(40):
        for rank, secs in zip(ranks, timings, strict=True):
            units = [rank.pace * each for each in latency.prefill_units(1000, 0)]
            rank.note_error(latency.prefill.note(units, secs))
    return [rank.pace for rank in ranks]


def test_a_slower_engine_is_known_as_such_and_equal_ones_look_equal():
    *usual, slow = paces(0.1, 0.104, 0.097, 0.3)
    assert len(set(usual)) == 1 and slow > 2 * usual[0]
