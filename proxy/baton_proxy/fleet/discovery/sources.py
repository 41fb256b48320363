"""Builds the sources of engines that the settings ask for."""

import asyncio
import dataclasses
import re
from collections.abc import Callable, Coroutine
from typing import Any

from baton_proxy.fleet.discovery.dns import NameWatch, is_named
from baton_proxy.fleet.discovery.selectors import read_selector
from baton_proxy.fleet.engine import BOTH, Pool, Role
from baton_proxy.fleet.membership import Membership, Sighting
from baton_proxy.loop.jobs import keep_running
from baton_proxy.settings import Settings, flag
from baton_proxy.upstream.endpoint import plain_url

Job = Callable[[], Coroutine[Any, Any, None]]

_URLS: dict[Pool, str] = {Role.PREFILL: "prefill", Role.DECODE: "decode", BOTH: "engine"}
_SELECTORS: dict[Pool, str] = {
    Role.PREFILL: "prefill_selector",
    Role.DECODE: "decode_selector",
    BOTH: "selector",
}
_POD_SETTINGS = (*_SELECTORS.values(), "service_discovery_port", "service_discovery_namespace")
# Every setting that says where engines are. A caller that starts its own has no use for them.
SOURCE_SETTINGS = (*_URLS.values(), "service_discovery", *_POD_SETTINGS)

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def can_find_engines(settings: Settings) -> bool:
    """Whether engines can ever join. Incomplete flags count, so that `sources` can name the gap."""
    names = (*SOURCE_SETTINGS, "admin_key", "admin_key_file")
    return any(_is_given(settings, name) for name in names)


def named_pools(settings: Settings) -> set[Pool]:
    names = (*_URLS.items(), *_SELECTORS.items())
    return {pool for pool, name in names if getattr(settings, name)}


def named_engines(settings: Settings) -> list[Sighting]:
    """List the engines given by URL. Raises `ValueError` for a bad URL or conflicting roles."""
    fixed = {*map(plain_url, (*settings.prefill, *settings.decode))}
    if twice := sorted(fixed.intersection(map(plain_url, settings.engine))):
        raise ValueError(f"{twice[0]} is named by --engine, and has a fixed role too; choose one")
    return [
        Sighting(role, url)
        for role, name in _URLS.items()
        for url in dict.fromkeys(map(plain_url, getattr(settings, name)))
    ]


class Named:
    """Follows the engines that the settings name by URL. One that is no longer named drains."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._watches: dict[Sighting, NameWatch | None] = {}
        self._tasks: dict[NameWatch, asyncio.Task[None]] | None = None  # while it runs

    def set(self, settings: Settings) -> None:
        earlier, self._watches = self._watches, {}
        for each in named_engines(settings):
            if each in earlier:
                self._watches[each] = earlier.pop(each)
            elif is_named(each.url):
                self._watches[each] = NameWatch(self._membership, each.role, each.url)
            else:
                self._watches[each] = None
                self._membership.report(_source(each), [each])
        for each, watch in earlier.items():
            self._membership.forget(watch.source if watch else _source(each))
            if watch and self._tasks:
                self._tasks.pop(watch).cancel()
        self._start_watches()

    async def run(self) -> None:
        tasks = self._tasks = {}
        self._start_watches()
        try:
            await asyncio.Future()
        finally:
            self._tasks = None
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    def _start_watches(self) -> None:
        for watch in filter(None, self._watches.values()):
            if self._tasks is not None and watch not in self._tasks:
                self._tasks[watch] = asyncio.create_task(keep_running(watch.run))


def _source(named: Sighting) -> str:
    return f"{flag(_URLS[named.role])} {named.url}"


def sources(settings: Settings, membership: Membership, named: Named) -> list[Job]:
    """Report the engines that are named outright, and return the jobs that find the others.

    Raises `ValueError` for a setting that cannot work.
    """
    named.set(settings)
    jobs: list[Job] = [named.run]
    if settings.service_discovery:
        return jobs + _pod_watches(settings, membership)
    for name in _POD_SETTINGS:
        if _is_given(settings, name):
            raise ValueError(f"{flag(name)} needs --service-discovery")
    return jobs


def without_pods(settings: Settings) -> Settings:
    """Check how pods are to be found, and drop that, for a process that has no cluster to ask."""
    if not settings.service_discovery:
        return settings
    _selectors(settings)
    _namespace(settings)
    unset = {name: getattr(Settings, name) for name in ("service_discovery", *_POD_SETTINGS)}
    return dataclasses.replace(settings, **unset)


def _namespace(settings: Settings) -> str:
    namespace = settings.service_discovery_namespace.lower()
    if namespace and not _NAMESPACE.fullmatch(namespace):
        raise ValueError(f"--service-discovery-namespace {namespace!r} is not a namespace's name")
    return namespace


def _pod_watches(settings: Settings, membership: Membership) -> list[Job]:
    selectors, namespace = _selectors(settings), _namespace(settings)
    # Only now, since the library takes half a second to import, and 45 MB.
    from baton_proxy.fleet.discovery.credentials import Credentials
    from baton_proxy.fleet.discovery.kubernetes import PodWatch

    credentials, port = Credentials(), settings.service_discovery_port
    namespace = namespace or credentials.namespace
    return [
        PodWatch(membership, credentials, namespace, role, selector, port).run
        for role, selector in selectors.items()
    ]


def _selectors(settings: Settings) -> dict[Pool, str]:
    selectors: dict[Pool, str] = {}
    for role, name in _SELECTORS.items():
        if not (parts := getattr(settings, name)):
            continue
        try:
            selector = read_selector(parts)
        except ValueError as error:
            raise ValueError(f"{flag(name)}: {error}") from None
        if same := [pool for pool, other in selectors.items() if other == selector]:
            raise ValueError(
                f"{flag(_SELECTORS[same[0]])} and {flag(name)} are both {selector}; "
                "add a label that tells the pools apart"
            )
        selectors[role] = selector
    if not selectors:
        raise ValueError(
            "--service-discovery needs --prefill-selector, --decode-selector or both, or "
            "--selector for engines without a fixed role"
        )
    return selectors


def _is_given(settings: Settings, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(Settings, name))
