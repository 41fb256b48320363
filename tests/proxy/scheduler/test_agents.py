"""Coding agents on two-way engines, beside hashing by conversation, in virtual time."""

import pytest

from bench import agents


@pytest.mark.parametrize("kind", agents.KINDS)
def test_agents_have_more_turns_in_time_than_under_hashing_and_fewer_tokens_computed(kind):
    plain, ours = (agents.play(None, kind, 1.0, 0, is_plain, 60) for is_plain in (True, False))
    assert ours.in_time > 1.15 * plain.in_time and ours.tokens < plain.tokens
