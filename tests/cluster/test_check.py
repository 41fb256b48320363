"""`baton check` on the shared cluster. Engines that are broken for good are in `tests/models`."""

import pytest

from baton_deploy.check.sizing import read_profile
from tests.support.deployed.checking import between, only_failure, problems, report, sized, statuses

pytestmark = pytest.mark.engines


def test_a_healthy_cluster_passes_and_is_left_as_it_was(cluster):
    with cluster.watch() as work:
        found = report(f"{cluster.proxy.url.upper()}/v1/\n")
    assert not problems(found)
    assert list(statuses(found["proxy"])) == ["reach", "pools", "split"]
    assert [each["url"] for each in found["engines"]] == [cluster.prefill.url, cluster.decode.url]
    (pair,) = found["pairs"]
    assert list(statuses(pair)) == ["layout", "kv", "answers", "overlap", "blocks"]
    assert pair["lengths"] == [127, 128, 129, 257]
    assert pair["gap"] <= pair["tolerance"] == 0.001
    assert pair["speed"]["transport"] == "shm"
    assert not pair["speed"]["is_mixed"]
    assert 257 * 46080 <= pair["speed"]["num_bytes"] <= 384 * 46080  # its bytes for a token
    # The decode engine found nothing in its cache, and read no prompt but one of two tokens.
    assert work.loaded >= sum(pair["lengths"])
    assert (work.cached, work.recomputes()) == (0, 0)
    assert work.computed < 16


def test_one_engine_is_timed_for_a_plan_even_without_a_connector(cluster, tmp_path):
    for engine in (cluster.decode, cluster.plain):
        size = report("--engine", engine.url, *sized(tmp_path, 64, 4, "--concurrency", "2"))["size"]
        assert (statuses(size), size["concurrency"]) == ({"size": "pass"}, 2)
        assert read_profile(tmp_path / "costs.json").context_tokens == 4096
        if engine is cluster.decode:
            assert (size["costs"]["slots"], size["costs"]["mixes_steps"]) == (16, True)


def test_an_engine_without_the_connector_is_named(cluster):
    found = report(*between(cluster.plain, cluster.decode))
    assert "baton engine" in only_failure(found, "connector", "no_connector")["fix"]


def test_swapped_pools_are_named(cluster):
    with cluster.watch():
        found = report(*between(cluster.decode, cluster.prefill))
    assert "swapped" in only_failure(found, "kv", "wrong_role")["fix"]
