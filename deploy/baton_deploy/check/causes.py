"""Why KV does not cross, and what to do about it."""

from collections.abc import Mapping

import httpx

from baton_connector.wire.address import is_loopback
from baton_connector.wire.failure import Reason
from baton_connector.wire.signing import SECRET_VARIABLE
from baton_connector.wire.ticket import Ticket
from baton_deploy.check.findings import Fault

_VLLM_PATH = (
    "on RBLN, start it with `baton engine`, or add --model-impl vllm (before vllm-rbln 0.12, "
    "VLLM_RBLN_USE_VLLM_MODEL=1)"
)
_SAME_RELEASE = "run the same release of Baton on both engines"
_SEE_LOG = "look for `no KV was loaded` in the decode engine's log"

_BY_REASON: dict[str, tuple[str, str]] = {
    Reason.MALFORMED: ("could not read the ticket or a message", _SAME_RELEASE),
    Reason.UNKNOWN_VERSION: ("does not know the version of the ticket or a message", _SAME_RELEASE),
    Reason.BAD_SIGNATURE: (
        "refused a signature: the engines' secrets differ, or only one has any",
        f"give every engine the same {SECRET_VARIABLE}; an engine reads it only when it starts",
    ),
    Reason.OTHER_PROMPT: (
        "took the ticket for another prompt's",
        "give an adapter the same weights on both engines, and changed weights a new name",
    ),
    Reason.OTHER_FINGERPRINT: (
        "has other weights or another layout than the prefill engine",
        f"start both with the same model and flags; for both values, {_SEE_LOG}",
    ),
    Reason.UNREACHABLE: (
        "cannot connect to the control port {address}, or to a KV port of that engine",
        "let decode engines reach {host} on the control port and one more port for each rank, "
        "which follow it if --kv-port is set; if {host} is not the prefill engine's address, set "
        f"--kv-host. For the port that failed, {_SEE_LOG}",
    ),
    Reason.RESTARTED: (
        "found another engine at {address} than the one that wrote the ticket",
        "see whether the prefill engine restarts; if not, give it a --kv-host that leads to it "
        "alone, and not a Service's or a load balancer's",
    ),
    Reason.LEASE_GONE: (
        "came after the lease of {lease_secs:g} s had ended",
        "raise the prefill engine's --lease-secs",
    ),
    Reason.CHECKSUM: (
        "got KV that was damaged or changed on its way",
        "check the network and the memory of both machines",
    ),
    Reason.CUT: (
        "lost its connection in the middle of the transfer",
        "see the prefill engine's log, and look for a firewall or service mesh on the KV ports",
    ),
    Reason.STALLED: (
        "waited too long for KV on an open connection",
        "check that the network passes large packets (MTU), and that the prefill engine's steps "
        "take well under 10 s",
    ),
    Reason.NO_SHARED_MEMORY: (
        "cannot share memory with the prefill engine, and one of them allows nothing else",
        "use --kv-transport auto, or run both as one user with the same /dev/shm",
    ),
    Reason.INTERNAL: ("met a fault in Baton", "report the traceback in either engine's log"),
}


def no_connector() -> Fault:
    return Fault(
        "no_connector",
        "it was started without BatonConnector or NixlConnector, so its requests run unsplit",
        "start it with `baton engine`, whose first lines say why if this model cannot be split",
    )


def nixl_failed(params: Mapping[str, object]) -> Fault:
    return Fault(
        "nixl_failed",
        f"NIXL could not load KV from {params.get('remote_host')}:{params.get('remote_port')}",
        "give the prefill engine a --kv-host that decode engines reach, on that port and on those "
        "that UCX chooses, and both engines the same --model, flags and releases; for the cause, "
        "look for `NIXL transfer failure` in the decode engine's log",
    )


def never_built() -> Fault:
    return Fault(
        "connector_not_built",
        "its flags name BatonConnector, but its scheduler never built one, as happens without a "
        "word on vllm-rbln's default model path",
        f"{_VLLM_PATH}; elsewhere, leave out any --scheduler-cls",
    )


def idle_connector(role: str, is_running: bool) -> Fault:
    """Explain a prefill engine that wrote no ticket, or a decode engine that ignored one."""
    what = "wrote no ticket" if role == "prefill" else "computed the prompt in spite of its ticket"
    if is_running:
        return Fault(
            "wrong_role",
            f"the {role} engine {what}, though its connector is running",
            f"start it with --role {role}, or see whether --prefill and --decode are swapped",
        )
    return Fault(
        "not_crossed",
        f"the {role} engine {what}, and has no metrics that say why",
        f"start it with --role {role} and without --disable-log-stats; {_VLLM_PATH}",
    )


def unproven() -> Fault:
    return Fault(
        "unproven",
        "neither the decode engine's usage nor its metrics show that this request loaded KV",
        "start it with --enable-prompt-tokens-details, as `baton engine` does",
    )


def recomputed(reason: str, ticket: Ticket, prefill_url: str, decode_url: str) -> Fault:
    """Explain a decode engine's `reason` for a recompute, which may be a later release's."""
    hosts = {httpx.URL(url).host for url in (prefill_url, decode_url)}
    is_elsewhere = len(hosts) > 1 and not all(map(is_loopback, hosts))
    dialled = reason in (Reason.UNREACHABLE, Reason.RESTARTED, Reason.BAD_SIGNATURE)
    if dialled and is_elsewhere and is_loopback(ticket.host):
        return Fault(
            reason,
            f"the prefill engine serves KV on {ticket.address}, which only its own host can reach",
            f"give every engine the same {SECRET_VARIABLE}, without which they keep to loopback, "
            "and see that neither --kv-host nor VLLM_HOST_IP is a loopback address",
        )
    what, fix = _BY_REASON.get(reason, ("loaded no KV", _SEE_LOG))
    facts = {"address": ticket.address, "host": ticket.host, "lease_secs": ticket.lease_ms / 1000}
    return Fault(reason, f"the decode engine {what.format(**facts)}", fix.format(**facts))
