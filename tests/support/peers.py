"""Other projects' programs that Baton must work with. `make peers` installs them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.engines import Server, plain_engine
from tests.support.waiting import free_port, until

_PEERS = Path(sys.prefix, "peers")
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
user {user} {group};
events {{}}
http {{
    access_log off;
    {temp_paths}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; proxy_read_timeout {read_timeout_secs}s; }}
    }}
}}
"""


def _with_peers():
    assert _PEERS.is_dir(), "run `make peers`"
    return {"PYTHONPATH": str(_PEERS)}


def vllm_router(log, prefill_url, decode_url, model=None, flags=()):
    pools = ["--vllm-pd-disaggregation", "--prefill", prefill_url, "--decode", decode_url]
    return _router(log, model, [*pools, *flags])


def round_robin(log, urls, model=None):
    """vllm-router as a plain load balancer."""
    return _router(log, model, ["--worker-urls", *urls, "--policy", "round_robin"])


def _router(log, model, flags):
    command = [sys.executable, "-m", "vllm_router.launch_router", "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--worker-startup-check-interval", "1", *flags]
    return Server(command, log, model=model, variables=_with_peers())


def nixl_engine(log, kv_role, model, ucx_transports="tcp,self", context=4096):
    transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    variables = {
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": ucx_transports,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    flags = ("--kv-transfer-config", json.dumps(transfer))
    return plain_engine(log, model, context, flags=flags, variables=variables | _with_peers())


@contextlib.contextmanager
def nginx(folder, upstream, read_timeout_secs):
    """With its default buffering. Yields its URL."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", f"{sys.prefix}/nginx/sbin"])
    program, port = shutil.which("nginx", path=path), free_port()
    assert program, "run `make peers`"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        _NGINX.format(
            temp_paths=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            user=folder.owner(),
            group=folder.group(),
            port=port,
            upstream=upstream,
            read_timeout_secs=read_timeout_secs,
        )
    )

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
