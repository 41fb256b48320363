"""Other projects' programs that Baton must work with. `make peers` installs them."""

import json
import sys
from pathlib import Path

from tests.support.engines import BATON, LOOPBACK, Server, on_path, plain_engine
from tests.support.waiting import free_port

_PEERS = Path(sys.prefix, "peers")


def _with_peers():
    assert _PEERS.is_dir(), "run `make peers`"
    return on_path(_PEERS)


def vllm_router(log, prefill_url, decode_url, model=None, flags=()):
    pools = ["--vllm-pd-disaggregation", "--prefill", prefill_url, "--decode", decode_url]
    return _router(log, model, [*pools, *flags])


def round_robin(log, urls, model=None):
    return balancer(log, urls, "round_robin", model)


def balancer(log, urls, policy, model=None):
    """vllm-router as a plain load balancer."""
    return _router(log, model, ["--worker-urls", *urls, "--policy", policy])


def _router(log, model, flags):
    command = [sys.executable, "-m", "vllm_router.launch_router", "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--worker-startup-check-interval", "1", *flags]
    return Server(command, log, model=model, variables=_with_peers())


def nixl_over_tcp():
    """The variables with which `--connector nixl` finds NIXL, and uses no shared memory."""
    return {**_with_peers(), "UCX_TLS": "tcp,self"}


def baton_nixl_engine(log, role, model, *vllm_flags, flags=()):
    command = [*BATON, "engine", "--connector", "NIXL", "--role", role, "--model", model, *flags]
    return Server([*command, "--", *vllm_flags], log, model=model, variables=nixl_over_tcp())


def nixl_engine(
    log,
    kv_role,
    model,
    ucx_transports="tcp,self",
    context=4096,
    flags=(),
    host=LOOPBACK,
    device="lo",
):
    transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    variables = {
        "UCX_NET_DEVICES": device,
        "UCX_TLS": ucx_transports,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": host.address,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    flags = ("--kv-transfer-config", json.dumps(transfer), *flags)
    return plain_engine(log, model, context, flags, variables | _with_peers(), host)
