"""Turns jobs and placements into the forms in which they travel between replicas, and back."""

from collections.abc import Collection, Mapping

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.replicas.messages import JobForm, PlacementForm, PromptForm
from baton_proxy.routing.policy import Demand, Fetch
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.job import Job, Placement
from baton_proxy.scheduler.placement.filters import serving
from baton_proxy.scheduler.world import World


def write_job(job: Job, world: World, now: float) -> JobForm:
    demand, fleet, tried = job.demand, world.fleet, job.tried
    if (pinned := demand.pinned_model) is not None:  # only this replica knows those weights
        same = {
            role: serving(fleet, role, demand.model, pinned, tried.get(role, ())) for role in Role
        }
        tried = {role: set(fleet.able(role)).difference(same[role]) for role in Role}
    return JobForm(
        # A name that no engine lists is whatever a client wrote.
        demand.model if demand.may_wait or fleet.knows(demand.model) else None,
        demand.session_id,
        _write_prompt(demand.prompt, demand.model, world) if demand.prompt else None,
        demand.is_split,
        demand.answer_tokens,
        demand.is_stream,
        now - demand.since,
        demand.may_wait,
        demand.priority,
        (demand.first_token_secs, demand.token_gap_secs),
        demand.is_retry,
        job.party,
        job.num_bytes,
        job.charge,
        job.choices,
        job.shows_first_token,
        job.roles,
        job.request,
        _urls(tried),
        _urls(job.shunned),
        demand.heeds_rank,
    )


def read_job(form: JobForm, fleet: Fleet, now: float) -> Job:
    demand = Demand(
        form.model,
        form.session_id,
        _read_prompt(form.prompt, fleet) if form.prompt else None,
        form.is_split,
        answer_tokens=form.answer_tokens,
        is_stream=form.is_stream,
        since=now - form.age_secs,
        may_wait=form.may_wait,
        priority=form.priority,
        first_token_secs=form.targets[0],
        token_gap_secs=form.targets[1],
        is_retry=form.is_retry,
        heeds_rank=form.heeds_rank,
    )
    return Job(
        demand,
        form.party,
        form.num_bytes,
        form.charge,
        form.choices,
        form.shows_first_token,
        form.roles,
        engines_at(form.tried, fleet) if form.tried else {},
        engines_at(form.shunned, fleet) if form.shunned else {},
        request=form.request,
        is_foreign=True,
    )


def write_placement(placement: Placement) -> PlacementForm:
    prefill, fetch = placement.prefill, placement.fetch
    return PlacementForm(
        placement.decode.url,
        placement.role,
        placement.forecast,
        prefill.url if prefill else None,
        placement.unsplit,
        placement.why,
        (fetch.holder.url, *fetch[1:]) if fetch else None,
    )


def read_placement(form: PlacementForm, fleet: Fleet) -> Placement | None:
    """Return None if this replica does not have its engines. A fetch is only a hint, and can go."""
    decode, prefill = fleet.get(form.decode), fleet.get(form.prefill or "")
    if decode is None or (form.prefill and prefill is None):
        return None
    holder = form.fetch and fleet.get(form.fetch[0])
    fetch = Fetch(holder, *form.fetch[1:]) if holder and form.fetch else None
    return Placement(decode, form.role, form.forecast, prefill, form.unsplit, form.why, fetch)


def engines_at(urls: Mapping[Role, list[str]], fleet: Fleet) -> dict[Role, set[Engine]]:
    return {role: set(filter(None, map(fleet.get, each))) for role, each in urls.items()}


def _urls(engines: Mapping[Role, Collection[Engine]]) -> dict[Role, list[str]]:
    return {role: [engine.url for engine in each] for role, each in engines.items() if each}


def _write_prompt(prompt: Prompt, model: str | None, world: World) -> PromptForm:
    caches = world.caches
    caches.estimate(prompt, model)
    published = caches.published(caches.blocks.followed, prompt, model)
    return PromptForm(
        prompt.size,
        prompt.tokens,
        prompt.is_counted,
        prompt.output_tokens,
        prompt.is_plain,
        prompt.space,
        prompt.cuts,
        prompt.keys,
        prompt.lasting_keys[-1:],  # the others serve only to read its text
        {engine.url: tokens for engine, tokens in published.items()},
    )


def _read_prompt(form: PromptForm, fleet: Fleet) -> Prompt:
    prompt = Prompt.__new__(Prompt)
    prompt.size, prompt.tokens, prompt.is_counted = form.size, form.tokens, form.is_counted
    prompt.output_tokens, prompt.is_plain, prompt.space = (
        form.output_tokens,
        form.is_plain,
        form.space,
    )
    prompt.cuts, prompt.keys, prompt.lasting_keys = form.cuts, form.keys, form.lasting_keys
    prompt.text = prompt.token_ids = prompt.salt = None
    prompt.published = {e: n for url, n in form.published.items() if (e := fleet.get(url))}
    return prompt
