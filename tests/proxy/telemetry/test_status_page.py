"""The status page, in Chromium."""

import asyncio
import re

import httpx
import pytest
from playwright.async_api import expect

from baton_proxy.settings import TeamSettings
from tests.support.outside.browser import browser_page
from tests.support.simulated.early import EarlyPrefill, GatedDecode
from tests.support.simulated.ranks import Ranks
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import writes
from tests.support.waiting import eventually, free_port

MARKUP = '<img src=x onerror="document.title=1">'
REMOTE = {"x-forwarded-for": "10.0.0.9"}

expect.set_options(timeout=30_000)


async def test_the_page_follows_the_cluster_and_loads_nothing_from_outside(serve):
    slow = Reporting(MARKUP, slots=2, weights="w")
    cluster = await serve([Reporting(MARKUP)], [slow], health_check_interval_secs=0.1)
    async with browser_page(viewport={"width": 400, "height": 800}) as page:
        await page.goto(f"{cluster.http.base_url}/")
        await expect(page.get_by_role("status")).to_have_text("Serving")
        await expect(page.locator("#verdict")).to_contain_text("Neither pool")
        await expect(page.locator("#decode .engine")).to_contain_text(
            f"{slow.url}● readyidle0 of 2"
        )

        slow.gate.clear()
        asks = [asyncio.create_task(cluster.ask(prompt=f"{n}")) for n in range(12)]
        await expect(page.locator("#verdict")).to_contain_text("Decode is the bottleneck")
        await expect(page.locator("#decode")).to_have_class(re.compile("tight"))
        slow.gate.set()
        await asyncio.gather(*asks)

        writes(slow, pause_secs=0.01)
        await cluster.ask(stream=True, headers={"x-request-id": MARKUP})
        newest = page.locator("#requests tr").first
        await expect(newest.locator(".id")).to_have_text(MARKUP)
        await expect(page.locator("#models")).to_have_text(MARKUP)
        assert (await page.locator("img").count(), await page.title()) == (0, "Baton")
        bars = await newest.locator(".track i").evaluate_all(
            "bars => bars.map(bar => [bar.className, bar.getBoundingClientRect().left])"
        )
        assert [name for name, _ in bars] == ["queue", "prefill_leg", "decode_leg", "relay"]
        assert bars == sorted(bars, key=lambda bar: bar[1]) and bars[0][1] < bars[-1][1]
        for chart in ("first_token", "handover", "token_gap"):
            line = page.locator(f"#{chart} path.median")
            await expect(line).to_have_attribute("d", re.compile(r"^M[\d.]+ [\d.]+h0"))
        assert await page.evaluate("document.documentElement.scrollWidth") <= 400

        slow.health = 500
        await expect(page.locator("#decode .why")).to_have_text("/health answered 500")
        await expect(page.locator("#verdict")).to_contain_text("No decode engine is ready")
        assert page.errors == []
        assert page.urls == {f"{cluster.http.base_url}/{path}" for path in ("", "status")}

        await cluster.stop()
        await expect(page.get_by_role("status")).to_contain_text("No answer from the proxy")


async def test_legs_that_overlap_are_drawn_one_above_the_other(serve):
    cluster = await serve([EarlyPrefill()], [GatedDecode()])
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: cluster.decode.seen)
    await asyncio.sleep(0.2)
    cluster.prefill.gate.set()
    await asking
    async with browser_page() as page:
        await page.goto(f"{cluster.http.base_url}/")
        newest = page.locator("#requests tr").first
        await newest.get_by_role("link").click()
        await expect(page.locator("#request")).to_contain_text("before the prefill ended")
        prefill, decode = await newest.evaluate(
            "() => ['prefill_leg', 'decode_leg'].map("
            "leg => document.querySelector(`#requests .${leg}`).getBoundingClientRect().toJSON())"
        )
    assert prefill["left"] <= decode["left"] < prefill["right"]
    assert prefill["top"] < prefill["bottom"] <= decode["top"] < decode["bottom"]


async def test_from_another_machine_the_page_asks_for_the_admin_key(serve):
    cluster = await serve(admin_key="sesame")
    async with browser_page(extra_http_headers=REMOTE) as page:
        await page.goto(f"{cluster.http.base_url}/")
        for key, refusal in (("wrong", "not this proxy's"), ("열려라", "printable ASCII")):
            await page.get_by_label("admin-key").fill(key)
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("alert")).to_contain_text(refusal)
        assert cluster.decode.url not in await page.content()
        await page.get_by_label("admin-key").fill(" sesame ")
        await page.keyboard.press("Enter")
        await expect(page.locator("#decode")).to_contain_text(cluster.decode.url)
        await page.reload()
        await expect(page.get_by_role("status")).to_have_text("Serving")


async def test_the_page_and_its_data_are_admin_routes(serve):
    port = free_port()
    cluster = await serve(admin_port=port)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as admin:
        for path in ("/", "/status"):
            assert (await cluster.http.get(path)).status_code == 404
            answer = await admin.get(path, headers={"origin": "https://app.example"})
            assert answer.status_code == 200
            assert "access-control-allow-origin" not in answer.headers
        assert (await admin.get("/status", headers=REMOTE)).status_code == 401


async def test_without_roles_the_page_shows_what_was_decided_and_gives_advice(serve):
    engines = [Reporting(weights="w") for _ in range(3)]
    cluster = await serve(0, 0, both=engines, first_token_target_ms=60_000)
    for _ in range(8):
        await cluster.ask(stream=True)
    async with browser_page() as page:
        await page.goto(f"{cluster.http.base_url}/")
        await expect(page.locator("#both")).to_contain_text("3 of 3 ready")
        await expect(page.locator("#prefill")).to_be_hidden()
        await expect(page.locator("#advice")).to_contain_text("100% of streams began within")
        await expect(page.locator("#advice")).to_contain_text("with 2 engines fewer")
        await expect(page.locator("#requests tr").first).to_contain_text("200 · unsplit")
        await expect(page.locator("#first_token text.target")).to_have_text("target 60 s")
        await expect(page.locator("#token_gap line.target")).to_have_count(1)
        assert page.errors == []


async def test_on_a_phone_it_warns_shows_teams_and_finds_a_request(serve):
    prefill, decode = Reporting(weights="w"), Reporting(weights="w")
    decode.peers[prefill.control.port], decode.unreachable = prefill, {prefill}
    teams = (TeamSettings("nightly batch", ("sk-1",), priority=10, tokens_per_minute=1),)
    cluster = await serve([prefill], [decode], teams=teams, admin_key="sesame")
    for name in ("the-first-of-them", *map(str, range(40))):
        await cluster.ask(headers={"x-api-key": "sk-1", "x-request-id": name}, stream=True)
    async with browser_page(viewport={"width": 390, "height": 800}) as page:
        await page.goto(f"{cluster.http.base_url}/")
        await page.get_by_label("admin-key").fill("sesame")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("status")).to_have_text("Degraded")
        await expect(page.locator("#verdict")).to_contain_text("KV transfers failed for 1 request")
        await expect(page.locator("#warnings")).to_contain_text("over its tokens-per-minute")
        await expect(page.locator("#teams tbody")).to_contain_text("nightly batch10")
        await expect(page.locator("#requests tr").first).to_contain_text("429 · its team is over")
        await page.get_by_role("searchbox").fill(" cmpl-The-First-Of-Them ")
        await expect(page.locator("#requests tr")).to_have_count(1)
        await expect(page.locator("#requests")).to_contain_text("KV port was unreachable")
        edges = await page.locator("td, input, li").evaluate_all(
            "cells => cells.map(cell => cell.getBoundingClientRect().right)"
        )
        assert 300 < max(edges) <= 390
        await page.get_by_role("searchbox").fill(MARKUP)
        await expect(page.locator("#unfound")).to_be_visible()
        (refusal,) = page.errors  # by which it knew to ask for the key
        assert "status of 401" in refusal


@pytest.mark.parametrize("width", [1280, 390])
async def test_a_link_opens_one_request_and_shows_its_stall_without_a_tooltip(serve, width):
    engines = [Reporting(weights="w") for _ in range(3)]
    cluster = await serve(0, 0, both=engines, health_check_interval_secs=0.1)
    engines[1].health = engines[2].health = 500
    await eventually(lambda: sum(each.is_healthy for each in cluster.proxy.fleet) == 1)
    writes(engine := engines[0], pause_secs=0.05)
    name = f"{MARKUP} & #1"
    asking = asyncio.create_task(cluster.ask(stream=True, headers={"x-request-id": name}))
    await eventually(lambda: engine.written > 2)
    engine.core.clear()
    async with browser_page(viewport={"width": width, "height": 800}) as page:
        await page.goto(f"{cluster.http.base_url}/")
        await expect(page.get_by_role("status")).to_have_text("Degraded")
        await expect(page.locator("#verdict")).to_contain_text("2 of 3 engines are out")
        await expect(page.locator(".engine .doing")).to_have_text(["decoding", "\u2013", "\u2013"])
        await page.locator("#running").get_by_role("link").click()
        await expect(page.locator("#request")).to_contain_text("It has had no token for")
        link = await page.locator("#permalink").evaluate("link => link.href")
        await expect(page.locator("#running")).to_contain_text("stalled for")
        engine.core.set()
        await asking

        await page.goto("about:blank")
        await page.goto(link)
        view = page.locator("#request")
        await expect(view.locator("h2")).to_have_text(f"Request {name}")
        for text in (f"It ran unsplit on {engine.url}", "over its target of 250 ms", "Decode leg"):
            await expect(view.get_by_text(text)).to_be_visible()
        await expect(view.locator("tr", has_text="Longest pause").locator("i")).to_be_visible()
        lines = await page.locator(".port").evaluate_all(
            "ports => ports.map(port => port.getClientRects().length)"
        )
        assert len(lines) > 5 and set(lines) == {1}
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        await page.goto(f"{link}7")
        await expect(view).to_contain_text("No replica has this request")
        assert (await page.locator("img").count(), page.errors) == (0, [])


async def test_the_page_lists_the_replicas_and_finds_a_request_of_another(linked):
    first, second = group = await linked(2)
    await first.ask(headers={"x-request-id": "on-the-first"})
    async with browser_page() as page:
        await page.goto(f"{second.http.base_url}/")
        rows = page.locator("#replicas tbody tr")
        await expect(rows).to_have_text(
            [re.compile("● decides"), re.compile(r"this one\)● relays")]
        )
        await page.locator("#search").fill("on-the-first")
        await expect(page.locator("#requests .id")).to_have_text("on-the-first")
        await group.kill(first)
        await expect(page.locator("#warnings")).to_contain_text("decides by itself")
        await expect(page.locator("#replicas")).to_be_hidden()


async def test_several_models_and_their_ranks_are_told_apart(serve):
    ranks = Ranks([Reporting(MARKUP), Reporting(MARKUP)])
    cluster = await serve([Reporting("big")], [Reporting("big")], both=[ranks, Reporting("small")])
    async with browser_page(viewport={"width": 400, "height": 800}) as page:
        await page.goto(f"{cluster.http.base_url}/")
        await expect(page.locator("#both .engine")).to_have_count(3)
        await expect(page.locator("#both .engine", has_text="@1")).to_contain_text(MARKUP)
        for model in (MARKUP, "small"):
            await expect(page.locator("#both > .note")).to_contain_text(f"{model}: 1 of 1 ready")
        await expect(page.locator("#verdict")).to_contain_text("big: Neither pool")
        await expect(page.locator("#advice")).to_contain_text("small: There is too little")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 400
        assert (await page.locator("img").count(), page.errors) == (0, [])
