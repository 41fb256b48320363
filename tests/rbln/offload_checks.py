"""Run by `test_releases.py`: real LMCache under each vendor release's scheduler and allocation."""

import os

import pytest
from lmcache.v1.multiprocess.transfer_context import base
from lmcache.v1.platform.devices.rbln.device_ops import RblnDeviceOps

from baton_connector.ledger.admission import Admission
from baton_connector.wire.address import Address
from baton_deploy.launch.offload import Offload
from tests.offload.scheduled import computed, fresh, random_prefills, start_load
from tests.rbln import checks
from tests.rbln.checks import LAYOUTS, only
from tests.rbln.engine import BLOCK, IS_0_11_0, IS_0_12
from tests.support.scheduled import hand_over, run_until_idle, unique
from tests.support.waiting import until

engine = checks.engine


@pytest.fixture
def lmcache(monkeypatch):
    # LMCache picks its back end by the tensors' device, and these are on CPU.
    monkeypatch.setattr(base, "resolve_device_ops", lambda _: RblnDeviceOps())
    return [Offload(server=Address("127.0.0.1", int(os.environ["LMCACHE_PORT"]))).child(0).entry]


@only(IS_0_11_0)
def test_it_is_refused_with_what_to_install(engine, lmcache):
    with pytest.raises(ValueError, match="install lmcache-rbln"):
        engine("kv_producer", after=lmcache)


@only(not IS_0_11_0)
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sibling_loads_a_prompt_and_hands_it_over(engine, lmcache, layout, order):
    first, second = (engine("kv_producer", **{order: lmcache}, **LAYOUTS[layout]) for _ in "12")
    tokens = fresh(2500)
    assert computed(first, tokens) == 2500
    assert hand_over(second, engine("kv_consumer", **LAYOUTS[layout]), tokens) > 0
    assert second.computed == 2500 - 2 * BLOCK


@only(not IS_0_11_0)
@pytest.mark.parametrize("options", [{}, {"policy": "priority"}, {"is_async": True}][: 2 + IS_0_12])
def test_random_traffic_never_deadlocks_and_leaks_no_block(engine, lmcache, options):
    prefill = engine("kv_producer", blocks=6, after=lmcache, **options)
    random_prefills(prefill, engine("kv_consumer"), 0, [100, 1023, 1024, 1025, 2048, 2500], 30)


@only(not IS_0_11_0)
@pytest.mark.parametrize("has_headroom", [True, False])
def test_loads_that_fill_the_cache_need_headroom(engine, lmcache, monkeypatch, has_headroom):
    if not has_headroom:
        monkeypatch.setattr(Admission, "defers", lambda *_, **__: False)
    prefill = engine("kv_producer", blocks=5, after=lmcache)
    # Each loads one block of four. Then the first lacks three, and stands before the second.
    prompts = {unique("long"): fresh(3500), unique("short"): fresh(1500)}
    for tokens in prompts.values():
        computed(prefill, tokens[: BLOCK + 1])
    prefill.scheduler.reset_prefix_cache()
    for name, tokens in prompts.items():
        prefill.add(name, tokens, None)
    # Both lookups must have ended by the step in which the first load starts.
    (_, child) = prefill.scheduler.connector._connectors
    for request in prefill.scheduler.requests.values():
        until(lambda request=request: child.get_num_new_matched_tokens(request, 0)[0])
    for _ in range(100):
        prefill.step()
    assert (prefill.endings.keys() >= prompts.keys()) == has_headroom


@only(not IS_0_11_0)
def test_a_load_that_is_aborted_and_fails_leaves_nothing_cached(engine, lmcache, monkeypatch):
    prefill, tokens = engine("kv_producer", after=lmcache), fresh(BLOCK)
    computed(engine("kv_producer", after=lmcache), tokens)
    name, finish_step = start_load(prefill, tokens)
    prefill.abort(name)
    with monkeypatch.context() as patch:
        patch.setattr(base, "resolve_device_ops", None)  # so that the copy raises
        finish_step()
        run_until_idle(prefill)
    prefill.add("whole", tokens[:700], None)  # which checks the KV that it finds cached
    run_until_idle(prefill)
    assert prefill.computed == 700
