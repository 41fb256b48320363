"""How the time that some work takes is learnt."""

import random
from operator import mul

import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.scheduler.estimates.curve import Curve
from tests.support.simulated.desk import Desk, prompt_of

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


def test_a_slower_engine_is_known_as_such_and_equal_ones_look_equal():
    desk = Desk(*[Role.PREFILL] * 4, Role.DECODE)
    for number in range(40):
        for engine, secs in zip(desk.engines, (0.1, 0.104, 0.097, 0.3), strict=False):
            tried = {Role.PREFILL: set(desk.engines) - {engine}}
            job = desk.submit(prompt_of((number, 1000)), is_split=True, tried=tried)
            desk.run(secs)
            desk.begin(job, cached_tokens=0)
            desk.end(job)
    *usual, slow = (desk.ranks[engine].pace for engine in desk.engines[:4])
    assert len(set(usual)) == 1 and slow > 2 * usual[0]
