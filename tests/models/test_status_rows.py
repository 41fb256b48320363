"""The status page in Chromium, for what requests really go through on real engines."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.async_api import expect

from tests.support.engines import BATON, NEVER_REFUSE, Server, baton_engine, started
from tests.support.outside.browser import browser_page
from tests.support.real.models import save_model
from tests.support.real.pools import ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]


@pytest.fixture
def served(tmp_path):
    """A proxy whose requests have crossed, fetched, moved and resumed, and its last engines."""
    model = save_model(tmp_path / "model", "full")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        roles = enumerate(("prefill", "decode", "decode"))
        engines = [baton_engine(tmp_path / f"{at}.log", role, model=model) for at, role in roles]
        prefill, *decodes = engines
        ready(*(stack.enter_context(contextlib.closing(each)) for each in engines))
        command = [*BATON, "serve", "--prefill", prefill.url, "--min-prefill-tokens=0"]
        command += [*(f"--decode={each.url}" for each in decodes), "--admin-key=admin"]
        front = started(stack, Server([*command, *NEVER_REFUSE], tmp_path / "log", "/readiness"))
        front.http.headers["authorization"] = "Bearer admin"

        def ask(name, prompt, tokens, **fields):
            body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            headers = {"x-request-id": name}
            return front.http.post("/v1/completions", json=body | fields, headers=headers)

        def disturbed(name, disturb):
            """Return the engine that a stream ends on."""

            def written(engine):
                return engine.metrics()("vllm:generation_tokens_total")

            before = {each: written(each) for each in decodes}
            streaming = pool.submit(ask, name, prefill.tokens(name, 150), 800, stream=True)
            (old,) = until(lambda: [e for e in decodes if written(e) > before[e] + 150])
            old.sabotage("compute_slowly")  # so that it does not end first
            disturb(old)
            assert '"finish_reason":"length"' in streaming.result().text
            return old, next(each for each in decodes if each is not old)

        first = prefill.tokens("first", 200)
        answer = ask("crossed", first, 300, return_token_ids=True).json()["choices"][0]
        ask("fetched", first + answer["token_ids"] + first[:30], 2)
        left, taker = disturbed("moved", lambda old: front.http.delete(f"/workers/{old.url}"))
        left.sabotage("behave")
        front.http.post("/workers", json={"url": left.url, "worker_type": "decode"})
        until(lambda: front.http.get("/workers").text.count('"is_healthy":true') == 3)
        dead, _ = disturbed("resumed", lambda old: old.process.kill())
        yield front, prefill, taker, dead


async def test_the_rows_and_views_say_what_happened(served):
    front, prefill, taker, dead = served
    wanted = {
        "crossed": ("200 · split · KV crossed", f"Its prefill on {prefill.url} took"),
        "fetched": ("KV crossed · fetched 256 tokens", "128 were cached, 256 were fetched from"),
        "moved": ("KV crossed · moved", f"from an engine that was leaving, to {taker.url}."),
        "resumed": (" · resumed", f"Its decode leg on {dead.url} ended early"),
    }
    async with browser_page(viewport={"width": 390, "height": 800}) as page:
        await page.goto(front.url)
        await expect(page.locator("#verdict")).to_contain_text(
            f"is out: {dead.url}", timeout=30_000
        )
        for name, (summary, sentence) in wanted.items():
            link = page.get_by_role("link", name=name, exact=True)
            await expect(page.locator("#requests tr", has=link)).to_contain_text(summary)
            await link.click()
            await expect(page.locator("#request")).to_contain_text(sentence)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
