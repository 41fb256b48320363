"""Which sources of engines the settings ask for."""

from collections.abc import Callable, Coroutine
from typing import Any

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.membership import Membership, Sighting
from baton_proxy.settings import Settings

Job = Callable[[], Coroutine[Any, Any, None]]


def sources(settings: Settings, membership: Membership) -> list[Job]:
    """Report the engines that are named outright, and return the jobs that find the others.

    Raises `ValueError` for a setting that cannot work.
    """
    named = [Sighting(Role.PREFILL, url) for url in settings.prefill]
    named += [Sighting(Role.DECODE, url) for url in settings.decode]
    membership.report("the command line", named)
    return []
