"""Two-way engines beside the same engines behind a simple router, in virtual time."""

import pytest

from baton_proxy.scheduler import tuning
from baton_proxy.settings import Targets
from baton_proxy.simulation.engine import Costs
from bench import sweep

_RBLN = Costs(False, 0.02, 0.0004, 0.00015, 256, 8, 0.0, 0.00002, 200_000, 128)
_CLOSED_LOOP = sweep.Case(
    *(0, 4, _RBLN, Targets(), 1500, 60, 0.5, 0.75, True),
    *(0.0, 1, 0, 1, 0, 0, 1),
)
CASES = {
    "one engine": _CLOSED_LOOP._replace(size=1, tokens=4000),
    "slow steps": _CLOSED_LOOP._replace(costs=_RBLN._replace(step=0.2, stream=0.006), tokens=100),
    "hidden reasoning": _CLOSED_LOOP._replace(tokens=200, reasoning=1),
    "several choices": _CLOSED_LOOP._replace(tokens=200, several=0.5),
    "not streamed": _CLOSED_LOOP._replace(streamed=0),
    "a target that cannot be met": _CLOSED_LOOP._replace(targets=Targets(0.05, 0.01)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_does_not_lose_to_plain_engines_with(name):
    compared = sweep.compare(CASES[name])
    assert compared.is_met, str(compared)


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_it_does_not_lose_to_plain_engines_on_random_traffic(seed):
    compared = sweep.compare(sweep.Case.drawn(seed))
    assert compared.is_met, str(compared)


def test_agents_that_share_a_long_system_prompt_get_as_many_answers():
    costs = _RBLN._replace(slots=16, cache_tokens=60_000)
    case = _CLOSED_LOOP._replace(costs=costs, tokens=300, system_blocks=125, turns=4, load=1)
    assert sweep.compare(case).ratios[1] >= sweep.ANSWERS


def test_few_constants_steer_the_scheduler():
    values = [value for name, value in vars(tuning).items() if name.isupper()]
    assert sum(len(each) if isinstance(each, tuple) else 1 for each in values) <= 30
