"""nginx in front of a server."""

import contextlib
import socket
import subprocess

from tests.support.outside.programs import program
from tests.support.waiting import free_port, until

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


@contextlib.contextmanager
def nginx(folder, upstream, read_timeout_secs):
    """With its default buffering. Yields its URL."""
    port = free_port()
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

    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
