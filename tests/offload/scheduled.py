"""What the tests do with prefill engines that have real LMCache under a real scheduler.

Their arithmetic model checks all the KV that each step attends to, so wrong KV fails any of them.
"""

import random
import time

from vllm.v1.request import RequestStatus

from baton_connector.vllm_adapter.offload import LMCacheMPConnector
from tests.support.scheduled import run_until_idle, unique


def fresh(length):
    """A prompt that no server has seen, also from another process."""
    chance = random.Random()
    return [chance.randrange(2000) for _ in range(length)]


def lmcache_of(connector):
    (child,) = (c for c in connector.sub_connectors if isinstance(c, LMCacheMPConnector))
    return child


def computed(engine, tokens, params=None, **inputs):
    """How many tokens the engine computes of a prompt that its own cache does not have."""
    assert engine.scheduler.reset_prefix_cache()
    name, before = unique("whole"), engine.computed
    engine.add(name, tokens, params, **inputs)
    run_until_idle(engine)
    assert str(engine.endings[name].finish_reason) == "length"
    return engine.computed - before


def start_load(engine, tokens, params=None):
    """Stop where a real engine takes aborts: its ranks have their orders, and have not reported.

    Return the request's id, and a function that finishes the step.
    """
    engine.add(name := unique("loading"), tokens, params)
    request = engine.scheduler.requests[name]
    while True:
        plan = engine.scheduler.schedule()
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return name, lambda plan=plan: engine.scheduler.update_from_output(
                plan, engine._execute(plan)
            )
        assert request.status == RequestStatus.WAITING
        engine.scheduler.update_from_output(plan, engine._execute(plan))


def random_prefills(prefill, decode, seed, lengths, count):
    """Prompts that come again after their eviction, several at a time, and aborts in any phase."""
    chance, texts = random.Random(seed), [fresh(max(lengths)) for _ in range(5)]
    asked, aborted, claimed, loads = {}, set(), set(), set()

    def step():
        prefill.step()
        for name, request in prefill.scheduler.requests.items():
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                loads.add(name)
        for name in prefill.endings.keys() - claimed:
            claimed.add(name)
            decode.add(name, asked[name], prefill.endings[name].kv_transfer_params, 2)
        decode.step()
        time.sleep(0.001)

    for _ in range(count):
        asked[name := unique("random")] = chance.choice(texts)[: chance.choice(lengths)]
        params = {"do_remote_decode": True}
        prefill.add(name, asked[name], params, priority=chance.randrange(3))
        for _ in range(chance.randrange(12)):
            step()
            live = [r for r in prefill.scheduler.requests.values() if not r.is_finished()]
            if live and chance.random() < 0.05:
                aborted.add(victim := chance.choice(live).request_id)
                prefill.abort(victim)
    deadline = time.monotonic() + 60
    while asked.keys() - aborted - claimed:
        assert time.monotonic() < deadline, "the scheduler is stuck"
        step()
    run_until_idle(prefill, decode)
    assert asked.keys() - aborted <= decode.endings.keys()
    assert loads
    assert decode.transfers
    assert not decode.recomputes
