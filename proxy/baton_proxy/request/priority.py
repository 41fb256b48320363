"""Decides a request's priority, which is never above its team's, and how engines get it."""

from collections.abc import Callable
from typing import NamedTuple

from baton_proxy.dialects.route import PRIORITY_HEADER, Route
from baton_proxy.formats.body import Body
from baton_proxy.formats.headers import Headers

_MOST = 2**63 - 1  # that vLLM takes


class Priority(NamedTuple):
    value: int
    header: Headers  # what replaces the client's, if anything
    fields: dict[str, object]  # likewise. Older releases, and pooling routes, ignore the header


def decide(
    route: Route, body: Body, header: Callable[[bytes], bytes | None], of_team: int | None
) -> Priority:
    """Cap the client's priority at its team's. Without teams, it is passed on unchanged."""
    in_header, in_body = route.priorities(body, header)
    asked = in_body if in_header is None else in_header
    if of_team is None:
        return Priority(min(max(asked or 0, -_MOST), _MOST), [], {})
    value = of_team if asked is None else min(max(asked, of_team), _MOST)
    if (asked or 0) == (in_body or 0) == value:
        return Priority(value, [], {})
    is_unreadable = in_body is None and "priority" in body.fields  # that is the engine's to refuse
    fields: dict[str, object] = {"priority": value}
    told = [(PRIORITY_HEADER, b"%d" % value)]
    return Priority(value, told, fields if route.takes_priority and not is_unreadable else {})
