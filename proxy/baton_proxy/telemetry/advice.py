"""Says in a sentence how many engines a model's recent traffic needs."""

from collections.abc import Mapping

from baton_proxy.fleet.engine import BOTH, Pool
from baton_proxy.fleet.pressure import Pressure, Reach
from baton_proxy.settings import Targets
from baton_proxy.telemetry.words import counted, out_of_reach


def unreachable(reach: Reach, targets: Targets) -> str:
    return out_of_reach(targets, reach.idle, "one in ten recent prompts") if reach.idle else ""


def advice(
    pools: Mapping[Pool, Pressure], wanted: Mapping[Pool, int], reach: Reach, targets: Targets
) -> str:
    if text := unreachable(reach, targets):
        return text
    if not (reach.has_traffic or reach.is_on_target is False):
        return "There is too little recent traffic to size the fleet by."
    changes = {role: count - pools[role].engines for role, count in wanted.items()}
    if more := [_engines(count, role) for role, count in changes.items() if count > 0]:
        return f"To meet the targets, recent traffic needs {' and '.join(more)} more."
    if reach.is_on_target is False:
        return (
            "Streams miss their targets, although this many engines should carry the traffic when "
            "it is steady. For traffic that comes in bursts, run `baton plan` on the access log."
        )
    if fewer := [_engines(-count, role) for role, count in changes.items() if count < 0]:
        return f"Recent traffic would meet the targets with {' and '.join(fewer)} fewer."
    return "The fleet is the right size for recent traffic."


def _engines(count: int, role: Pool) -> str:
    return counted(count, "engine" if role is BOTH else f"{role.value} engine")
