"""Sends one prompt through a new cluster, and reports from the metrics what happened to it."""

import asyncio
import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton_proxy.app import Proxy
from baton_proxy.fleet.engine import Role

_QUESTION = "In one sentence, what do the runners in a relay race pass to each other?"
# The question alone is so short that it would run unsplit on a decode engine.
_BACKGROUND = (
    "In a relay race, each of four runners covers one leg of the course. A runner carries a baton, "
    "and hands it to the next one inside a marked zone. A team that drops it loses time, and one "
    "that hands it over outside the zone is out of the race."
)
_NIXL_BYTES, _NIXL_SECS = "vllm:nixl_bytes_transferred_sum", "vllm:nixl_xfer_time_seconds_sum"
_LIMIT = {"max_tokens": 40}
_TIMEOUT_SECS = 600.0
_NO_SUCH_ROUTE = (404, 501)

Figures = defaultdict[str, float]


class Sample(NamedTuple):
    command: str = ""  # that sends it again
    is_generated: bool = False


async def show_sample(proxy: Proxy, url: str) -> Sample:
    model, key = proxy.fleet.models()[0]["id"], proxy.keys.for_clients()
    decode_urls = [*{engine.server_url for engine in proxy.fleet if engine.role is Role.DECODE}]
    text = f"{_BACKGROUND} {_QUESTION}"
    requests: dict[str, dict[str, Any]] = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], **_LIMIT},
        "/v1/completions": {"prompt": text, **_LIMIT},  # for a model that has no chat template
        "/v1/embeddings": {"input": _QUESTION},
        "/classify": {"input": _QUESTION},
        "/pooling": {"input": _QUESTION},
    }
    # The listener is this process's own, and its certificate is seldom made out to loopback.
    async with httpx.AsyncClient(timeout=_TIMEOUT_SECS, trust_env=False, verify=False) as client:
        refused = None
        for path, prompt in requests.items():
            body = {"model": model, **prompt}
            before = await _figures(client, proxy, decode_urls)
            response = await client.post(
                url + path,
                json={**body, "temperature": 0} if "max_tokens" in body else body,
                headers={"authorization": f"Bearer {key}"} if key else None,
            )
            refused = response if response.status_code == 400 else refused
            if response.status_code not in (400, *_NO_SUCH_ROUTE):
                break
        else:
            if refused is None:  # such as a model for speech
                click.echo("\n  This model takes no text, so no sample prompt was sent.\n")
                return Sample()
            response = refused
        if response.status_code != 200:
            raise click.ClickException(
                f"The sample prompt got status {response.status_code}: {response.text}"
            )
        figures = await _figures(client, proxy, decode_urls)
    for name, value in before.items():
        figures[name] -= value
    if "max_tokens" in body:
        click.echo(_report(response.json(), figures, bool(proxy.settings.engine)))
    else:
        click.echo(f"\n  Prompt: {_QUESTION}\n  Answer: {response.json()['data']!s:.70} ...\n")
    return Sample(_curl(url + path, body, needs_key=bool(key)), "max_tokens" in body)


async def _figures(client: httpx.AsyncClient, proxy: Proxy, urls: Sequence[str]) -> Figures:
    """Return the proxy's and the decode engines' metrics, summed by name and phase or source."""
    families = list(proxy.metrics.registry.collect())
    for response in await asyncio.gather(*(client.get(f"{url}/metrics") for url in urls)):
        families += text_string_to_metric_families(response.text)
    figures: Figures = defaultdict(float)
    for family in families:
        for sample in family.samples:
            kind = sample.labels.get("phase") or sample.labels.get("source")
            figures[f"{sample.name}:{kind}" if kind else sample.name] += sample.value
    return figures


def _report(answer: dict[str, Any], figures: Figures, is_planned: bool) -> str:
    choice, usage = answer["choices"][0], answer["usage"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    num_bytes = figures["vllm:baton_received_bytes_total"] + figures[_NIXL_BYTES]
    crossed = figures["vllm:prompt_tokens_by_source_total:external_kv_transfer"]
    prefill_secs = figures["baton_phase_seconds_sum:prefill_leg"]
    transfer_secs = figures["vllm:baton_transfer_seconds_sum"] + figures[_NIXL_SECS]
    leg_secs = figures["baton_phase_seconds_sum:decode_leg"] - figures["baton_overlap_seconds_sum"]
    decode_secs = max(0.0, leg_secs - transfer_secs)
    rows = [
        ("prefill", prefill_secs, f"read {usage['prompt_tokens']} prompt tokens"),
        (
            "transfer",
            transfer_secs,
            f"{crossed:.0f} tokens crossed as {num_bytes:,.0f} bytes of KV",
        ),
        ("decode", decode_secs, f"wrote {usage['completion_tokens']} tokens"),
    ]
    note = ""
    if not num_bytes and figures["baton_unsplit_requests_total"]:
        rows = [("unsplit", leg_secs, " and ".join(what for _, _, what in rows[::2]))]
        note = "  It would have stalled no stream, so one engine did it all.\n" * is_planned
    elif not num_bytes:
        rows[1] = ("transfer", 0.0, "the engines report none; see their logs")
    # A model's text could hold terminal escapes.
    shown = "".join(c if c.isprintable() else " " for c in text or "").strip()
    table = "".join(f"  {name:<9}{secs * 1000:>7,.0f} ms   {what}\n" for name, secs, what in rows)
    return f"\n  Prompt: ... {_QUESTION}\n  Answer: {shown}\n\n{table}{note}"


def _curl(url: str, body: dict[str, Any], needs_key: bool) -> str:
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if needs_key else ""
    data = shlex.quote(json.dumps(body))
    return f"  curl {shlex.quote(url)} -H 'Content-Type: application/json'{key} -d {data}"
