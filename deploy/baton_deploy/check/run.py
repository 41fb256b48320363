"""A whole check: each engine, each pair, the proxy, and then the sizing."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator

from baton_connector.wire.client import LeaseClient
from baton_deploy.check import sizing
from baton_deploy.check.calls import new_client
from baton_deploy.check.engine import Engine
from baton_deploy.check.findings import Fault, PairResult, Results, SizeResult, Status, Subject
from baton_deploy.check.pairs.answers import References
from baton_deploy.check.pairs.handover import Handover
from baton_deploy.check.pairs.pair import Pair
from baton_deploy.check.proxy import Proxy
from baton_deploy.check.targets import Targets
from baton_proxy.fleet.engine import BOTH, Role

Match = tuple[Engine, Engine, str]  # a prefill engine, a decode engine, and a model of both


async def run_checks(
    targets: Targets, model: str, work: sizing.Workload | None, tell: Callable[[str], None]
) -> Results:
    results, proxy = Results(), None
    async with contextlib.AsyncExitStack() as stack:
        if targets.proxy_url:
            client = await stack.enter_async_context(new_client(targets.proxy_trust))
            proxy = Proxy(targets.servers(client))
            results.proxy = proxy.result
            tell(f"Checking the proxy {targets.proxy_url}")
            if not (
                await proxy.result.run("reach", proxy.check_reach()) and await proxy.takes_key()
            ):
                return results

        client = await stack.enter_async_context(new_client(targets.engine_trust))
        engines = await targets.find_engines(client, proxy.workers if proxy else None)
        results.engines = [engine.result for engine in engines]
        tell(f"Checking {len(engines)} engines")
        matches = await _check_engines(engines, model)
        _tell_failures({engine.url: engine.result for engine in engines}, tell)

        leases = stack.enter_context(contextlib.closing(LeaseClient()))
        references: References = {}
        pairs = [Pair(Handover(*match, leases), references) for match in matches]
        results.pairs = [pair.result for pair in pairs]
        await _check_pairs(pairs, tell)

        if proxy:
            tell("Checking that the proxy splits")
            without_kv = [engine for engine in engines if engine.other_route]
            roles = [Role.DECODE] if len(without_kv) == len(engines) > 0 else list(Role)
            await proxy.result.run("pools", proxy.check_pools(roles))
            for engine in engines:
                proxy.explain(engine)
            # Through a pair that fails, a request proves nothing, and can get the pair set aside.
            if good := [pair for pair in pairs if not pair.result.has_failed]:
                await proxy.result.run("split", proxy.check_split(good[0].handover))
            elif sound := [each for each in without_kv if not each.result.has_failed]:
                await proxy.result.run("split", sound[0].check_without_kv(proxy.clients))
        if work:
            results.size = await _size(engines, model, results.pairs, work, tell)
    return results


def _tell_failures(subjects: dict[str, Subject], tell: Callable[[str], None]) -> None:
    """Report failures at once, as the other checks can take minutes. The fixes come later."""
    for name, subject in subjects.items():
        for finding in subject.checks:
            if finding.status is Status.FAIL:
                tell(f"{name} fails its {finding.check} check ({finding.cause})")


async def _check_engines(engines: list[Engine], wanted: str) -> list[Match]:
    """Check each engine, and return the pairs whose engines both passed."""
    await asyncio.gather(*(each.result.run("reach", each.check_reach()) for each in engines))
    reached = [engine for engine in engines if not engine.result.has_failed]
    are_all_up = len(reached) == len(engines)
    for engine in [engine for engine in reached if engine.other_route]:
        await engine.result.run("connector", engine.check_without_kv(engine.server))
        reached.remove(engine)
    matches = list(_match(reached, wanted))
    models = {engine: model for *both, model in matches for engine in both}
    for engine in reached:
        if engine not in models and are_all_up:
            _note_no_partner(engine, wanted, others_have_one=bool(matches))
        # Its partner may be one of those that are down, and its own faults are still of use.
        elif engine not in models and (model := _choose_model([engine], wanted)):
            models[engine] = model
    await asyncio.gather(
        *(each.result.run("connector", each.check_connector(name)) for each, name in models.items())
    )
    return [match for match in matches if not any(each.result.has_failed for each in match[:2])]


def _match(engines: list[Engine], wanted: str) -> Iterator[Match]:
    for prefill in (engine for engine in engines if engine.role is not Role.DECODE):
        for decode in (engine for engine in engines if engine.role is not Role.PREFILL):
            # One server in both pools would find the prompt in its own cache.
            if prefill.url != decode.url and (model := _choose_model([prefill, decode], wanted)):
                yield prefill, decode, model


def _choose_model(engines: list[Engine], wanted: str) -> str | None:
    """Choose a model that all the engines serve. vLLM lists a model before its adapters."""
    names = [wanted] if wanted else engines[0].models
    return next((name for name in names if all(name in each.models for each in engines)), None)


def _note_no_partner(engine: Engine, wanted: str, others_have_one: bool) -> None:
    served = ", ".join(engine.models)
    if wanted and wanted not in engine.models:
        if not others_have_one:
            detail = f"it does not serve {wanted}, but {served}"
            engine.result.note("partner", Fault("no_model", detail, "give --model as it is listed"))
        return
    # A decode engine runs requests unsplit without one.
    is_of_use = engine.role is BOTH or (others_have_one and engine.role is Role.DECODE)
    fault = Fault(
        "no_partner",
        f"no other engine of the other pool serves {wanted or served}, so it was not checked",
        "give both pools an engine with the same --model, or the same --served-model-name",
        Status.WARN if is_of_use else Status.FAIL,
    )
    engine.result.note("partner", fault)


async def _check_pairs(pairs: list[Pair], tell: Callable[[str], None]) -> None:
    """Check pairs in parallel. Each prefill engine begins at a different decode engine."""
    rows: dict[Engine, list[Pair]] = {}
    numbers = itertools.count(1)
    for pair in pairs:
        rows.setdefault(pair.handover.prefill, []).append(pair)

    async def check_row(first: int, row: list[Pair]) -> None:
        for pair in row[first:] + row[:first]:
            name = f"{pair.result.prefill} -> {pair.result.decode}"
            tell(f"Checking pair {next(numbers)} of {len(pairs)}, {name}")
            await pair.check()
            _tell_failures({name: pair.result}, tell)

    await asyncio.gather(*(check_row(n % len(row), row) for n, row in enumerate(rows.values())))


async def _size(
    engines: list[Engine],
    wanted: str,
    pairs: list[PairResult],
    work: sizing.Workload,
    tell: Callable[[str], None],
) -> SizeResult | None:
    """Time one engine, which decodes if any does. None if none answers, which has been reported."""
    for engine in sorted(engines, key=lambda each: each.role is Role.PREFILL):
        if not engine.other_route and (model := _choose_model([engine], wanted)):
            result = SizeResult(engine.url, work.prompt_tokens, work.answer_tokens)
            speeds = [each.speed.gb_per_sec for each in pairs if each.speed]
            tell(f"Timing {engine.url}")
            await result.run("size", sizing.measure(engine, model, work, speeds, result))
            return result
    return None
