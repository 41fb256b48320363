"""Sets up vLLM's NixlConnector, or on RBLN the vendor's, from the flags of `baton engine`."""

import argparse
import math
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import click

from baton_connector.wire.address import Address, is_loopback
from baton_deploy.launch.flags import local_ranks
from baton_deploy.launch.process import LOOPBACK, reserve_ports
from baton_deploy.launch.rbln import Npus

_HOST, _PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
_MIN_LEASE_SECS = 6  # it renews a lease every sixth of its length, in whole seconds
_BATONS_OWN = {
    "transport": "--kv-transport. UCX_TLS chooses NIXL's transport",
    "connections": "--kv-connections",
    "encryption": "--no-kv-encryption. NIXL never encrypts KV",
    "staging_mb": "--staging-mb",
    "copy_stall_ms": "--copy-stall-ms",
    "weights_id": "--weights-id. NIXL compares only --model, so give new weights a new path",
}


def check(settings: Mapping[str, object]) -> None:
    """Refuse what cannot work with NIXL. `settings` are named as BatonConnector's are."""
    for name in sorted(settings.keys() & _BATONS_OWN.keys()):
        raise click.UsageError(f"--connector nixl does not take {_BATONS_OWN[name]}")
    if any(mark in str(settings.get("host")) for mark in ",/"):
        raise click.UsageError(
            "--connector nixl takes one address in --kv-host. UCX_NET_DEVICES chooses NIXL's links"
        )
    if not (find_spec("nixl") or find_spec("nixl_rocm")):
        raise click.ClickException(
            "--connector nixl needs NIXL, which is not installed in this Python environment; run "
            "`pip install nixl`, and for RDMA on RBLN install nixl-rbln from the vendor's portal."
        )


def entry(settings: Mapping[str, Any], npus: Npus | None) -> dict[str, object]:
    """Return NIXL's part of --kv-transfer-config."""
    fields: dict[str, object] = {"kv_connector": "NixlConnector"}
    if npus:
        is_direct = find_spec("nixl_rbln") and npus.is_at_least(0, 11, 2)
        buffer = "rbln" if is_direct else "cpu"
        fields = {"kv_connector": "RblnNixlConnector", "kv_buffer_device": buffer}
    if secs := settings.get("lease_secs"):
        if secs < _MIN_LEASE_SECS:
            raise click.UsageError(
                f"--lease-secs is {secs:g}, and NIXL cannot renew a lease under {_MIN_LEASE_SECS} s"
            )
        fields["kv_connector_extra_config"] = {"kv_lease_duration": math.ceil(secs)}
    return fields


def side_channel(
    settings: Mapping[str, Any], given: argparse.Namespace, variables: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that say where NIXL listens. Its ports stay reserved across an exec."""
    typed = (settings.get("host"), variables.get(_HOST), variables.get("VLLM_HOST_IP"), LOOPBACK)
    hosts = [text.strip().strip("[]") for text in typed if text and text.strip()]
    host = next(each for each in hosts if each not in ("0.0.0.0", "::"))
    if host != hosts[0] and is_loopback(host):
        raise click.UsageError(
            f"NIXL tells other engines the address that it listens on, which cannot be {hosts[0]}; "
            "give this machine's own in --kv-host or VLLM_HOST_IP"
        )
    text = str(settings.get("port", variables.get(_PORT, "").strip() or 0))
    if not text.isdecimal():
        raise click.UsageError(f"{_PORT} is {text!r}, and must be a port")
    ranks, port = local_ranks(given), int(text)  # NIXL adds the rank to the port
    # Tried here, since vLLM would wait for ever for a listener that has failed.
    held = reserve_ports(len(ranks), Address(host, port and port + ranks[0]))
    found = {_HOST: host, _PORT: str(held[0].getsockname()[1] - ranks[0])}
    for reservation in held:
        reservation.set_inheritable(True)
        reservation.detach()
    if is_loopback(host):  # or the KV itself would still be served on every interface
        return {**found, "UCX_NET_DEVICES": variables.get("UCX_NET_DEVICES", "lo")}
    click.echo(
        f"Warning: NIXL has no authentication, so whoever can reach {host} can read and change "
        "this engine's KV; let only other engines reach it.",
        err=True,
    )
    return found
