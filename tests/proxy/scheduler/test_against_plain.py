"""Two-way engines beside the same engines behind a simple router, in virtual time."""

import pytest

from baton_proxy.scheduler import tuning
from bench import sweep

CASES = {**sweep.HARD, "not streamed": sweep.USUAL._replace(streamed=0)}
SHARED_PROMPT = CASES.pop("a long system prompt")


@pytest.mark.parametrize("name", CASES)
def test_it_does_not_lose_to_plain_engines_with(name):
    compared = sweep.compare(CASES[name])
    assert compared.is_met, str(compared)


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_it_does_not_lose_to_plain_engines_on_random_traffic(seed):
    compared = sweep.compare(sweep.Case.drawn(seed))
    assert compared.is_met, str(compared)


def test_agents_that_share_a_long_system_prompt_get_as_many_answers():
    assert sweep.compare(SHARED_PROMPT).ratios[1] >= sweep.ANSWERS


def test_few_constants_steer_the_scheduler():
    values = [value for name, value in vars(tuning).items() if name.isupper()]
    assert sum(len(each) if isinstance(each, tuple) else 1 for each in values) <= 30
