"""Several models behind one proxy: their pools, their targets and who may call them."""

import asyncio

import httpx
import msgspec
import pytest

from baton_deploy.commands import status_text
from baton_proxy.config.file import ConfigError, load
from baton_proxy.settings import Settings, Targets, TeamSettings
from tests.support.metrics import Scrape
from tests.support.simulated.reporting import Reporting, next_reports
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.virtual_time

GAUGES = ("vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")


@pytest.fixture
def two_models(serve):
    """`big` has fixed pools with two slots, and `small` one two-way engine."""

    async def start(**settings):
        small, decode = Reporting("small"), Reporting("big", slots=2, weights="same")
        small.adapters = {"tuned"}
        cluster = await serve([Reporting("big")], [decode], both=[small], **settings)
        cluster.small = small
        return cluster

    return start


async def test_each_models_pools_have_their_own_figures(two_models):
    cluster = await two_models()
    cluster.decode.gate.clear()
    cluster.decode.kv_usage = 0.25
    asking = [asyncio.create_task(cluster.ask(model="big")) for _ in range(5)]
    await eventually(
        lambda: cluster.decode.running == 2 and len(cluster.proxy.scheduler.waiting) == 3
    )
    await next_reports(cluster.decode)
    metrics, status = await cluster.metrics(), await cluster.status()
    cluster.decode.gate.set()
    await asyncio.gather(*asking)
    pools = [("big", "prefill"), ("big", "decode"), ("small", "both")]
    for name, values in {
        "baton_pool_waiting_requests": [0, 3, 0],
        "baton_pool_busy_ratio": [0, 1, 0],
        "baton_pool_engines": [1, 1, 1],
        "baton_engine_load": [0, 2, 0],
    }.items():
        assert [metrics(name, model=model, role=role) for model, role in pools] == values
        assert metrics(name) == sum(values)
    assert all(metrics("baton_engines_wanted", model=m, role=role) >= 1 for m, role in pools)
    assert [metrics(name, model_name="big") for name in GAUGES] == [3, 2, 0.25]
    assert [metrics(name, model_name="small") for name in GAUGES] == [0, 0, 0]
    assert {name: [*row["pools"]] for name, row in status["models"].items()} == {
        "big": ["prefill", "decode"],
        "small": ["both"],
    }
    assert status["pools"]["both"]["engines"] == 1
    text = status_text.as_text(msgspec.convert(status, status_text.Status))
    assert "\nsmall: On average the engines are" in text and "\nbig: " in text


async def test_a_model_is_held_to_its_own_targets(two_models):
    cluster = await two_models(first_token_target_ms=5000, model_targets=["BIG=100"])
    cluster.decode.secs = cluster.small.secs = 1
    for model, within in (("big", 0), ("small", 1), ("tuned", 2)):
        await cluster.record(await cluster.ask(model=model, stream=True))
        assert (await cluster.metrics())(
            "baton_streams_within_target_total", target="both"
        ) == within
    models = (await cluster.status())["models"]
    assert [row["targets"]["first_token_secs"] for row in models.values()] == [0.1, 5]


async def test_one_models_targets_do_not_change_how_another_is_split(serve):
    prefills, decodes = ([Reporting("a"), Reporting("b")] for _ in range(2))
    cluster = await serve(prefills, decodes, model_targets=["a=:200"], min_prefill_tokens=500)
    records = [await cluster.record(await cluster.ask(model=name)) for name in "ab"]
    assert [bool(each.why) for each in records] == [True, False]
    assert records[1].unsplit == "short_prompt"


@pytest.mark.parametrize(
    ("typed", "targets"),
    [
        ("org/M=1500:100", (1.5, 0.1)),
        (' "org/m = 1500, 100" ', (1.5, 0.1)),
        ("org/m=1.5e3,", (1.5, 0.3)),
        ("org/m=:100", (2, 0.1)),
    ],
)
def test_a_models_targets_are_read_as_they_are_typed(typed, targets):
    settings = Settings(model_targets=(typed,), token_gap_target_ms=300)
    assert Targets.by_model(settings) == {"org/m": targets}


@pytest.mark.parametrize("typed", [["m"], ["m=:"], ["m=0:5"], ["=1:1"], ["m=2s"], ["m=1", "M=2"]])
def test_bad_targets_are_refused(typed):
    with pytest.raises(ValueError, match="--model-targets"):
        Settings(model_targets=tuple(typed))


async def test_an_expected_model_without_engines_is_unavailable_and_not_unknown(two_models):
    cluster = await two_models(expect_model=("big", "slow"))
    assert (await cluster.ask(model="slow")).status_code == 503
    assert not (cluster.small.seen or cluster.decode.seen or cluster.prefill.seen)
    assert (await cluster.ask(model="big")).status_code == 200
    metrics = await cluster.metrics()
    assert (
        'baton_pool_engines{model="slow",role="decode"} 0.0'
        in (await cluster.admin("/metrics")).text
    )
    assert metrics("baton_engines_wanted", model="slow", role="decode") == 1


async def test_a_team_calls_and_lists_only_its_models(two_models):
    teams = {"small": ("Small",), "tuned": ("tuned",), "all": ()}
    cluster = await two_models(
        teams=tuple(TeamSettings(n, api_key=(f"sk-{n}",), models=m) for n, m in teams.items())
    )
    for team, allowed in (
        ("small", {"small"}),
        ("tuned", {"tuned"}),
        ("all", {"big", "small", "tuned"}),
    ):
        key = {"authorization": f"Bearer sk-{team}"}
        cards = (await cluster.http.get("/v1/models", headers=key)).json()["data"]
        assert {card["id"] for card in cards} == allowed
        for path in ("/v1/completions", "/v1/embeddings", "/tokenize"):
            for model in ("big", "small", "tuned", *["SMALL"] * (team != "all")):
                response = await cluster.ask(path, key, model=model)
                assert response.status_code == (200 if model in allowed else 404)
    refused = await cluster.ask(headers={"authorization": "Bearer sk-small"}, model="big")
    assert refused.json()["error"]["message"] == "The model `big` does not exist."


@pytest.mark.parametrize("fields", [{}, {"model": None}, {"model": ""}])
async def test_a_request_without_a_model_stays_within_its_teams(two_models, fields):
    teams = [TeamSettings(n, api_key=(f"sk-{n}",), models=(n,)) for n in ("small", "tuned")]
    cluster = await two_models(teams=tuple(teams))
    for _ in range(4):
        await cluster.ask(headers={"authorization": "Bearer sk-small"}, **fields)
    response = await cluster.ask(headers={"authorization": "Bearer sk-tuned"}, **fields)
    assert response.status_code == 400 and "`model`" in response.text
    assert len(cluster.small.seen) == 4 and not (cluster.prefill.seen or cluster.decode.seen)


@pytest.mark.parametrize("typed", ["[a, org/b]", "a, org/b", "\n      - a\n      - 'org/b'"])
def test_a_teams_models_are_read_from_the_file(tmp_path, typed):
    (file := tmp_path / "baton.yaml").write_text(
        f"teams:\n  t:\n    api-key: k\n    Models: {typed}\n"
    )
    assert load(str(file), {}).teams[0].models == ("a", "org/b")


@pytest.mark.parametrize("typed", ["[]", "", "','"])
def test_an_empty_list_does_not_open_every_model(tmp_path, typed):
    (file := tmp_path / "baton.yaml").write_text(
        f"teams:\n  t:\n    api-key: k\n    models: {typed}\n"
    )
    with pytest.raises(ConfigError, match="line 4: models"):
        load(str(file), {})


@pytest.mark.parametrize("has_admin_port", [False, True])
@pytest.mark.parametrize("is_public", [False, True])
async def test_clients_see_the_load_only_if_it_is_made_public(
    two_models, is_public, has_admin_port
):
    port = free_port() if has_admin_port else 0
    cluster = await two_models(
        api_key=("k",), admin_key="admin", admin_port=port, public_load_metrics=is_public
    )
    response = await cluster.http.get("/metrics")
    assert response.status_code == (200 if is_public else 404 if port else 401)
    assert "baton_" not in response.text and "127.0.0.1" not in response.text
    if is_public:
        assert [Scrape(response.text)(name) for name in GAUGES] == [0, 0, 0]
    url = httpx.URL(cluster.http.base_url, port=port or cluster.http.base_url.port, path="/metrics")
    assert (
        "baton_pool"
        in (await cluster.http.get(url, headers={"authorization": "Bearer admin"})).text
    )
