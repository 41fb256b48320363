"""A real Prometheus, with the shipped alert rules."""

import contextlib
import json
import subprocess

import httpx

from tests.support.engines import ROOT
from tests.support.outside.programs import program
from tests.support.waiting import free_port, until

ALERTS = ROOT / "deploy/grafana/alerts.yaml"
DASHBOARD = ROOT / "deploy/grafana/dashboard.json"


class Prometheus(httpx.Client):
    def ask(self, path, **params):
        answer = self.get(f"/api/v1/{path}", params=params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(folder, **servers):
    """It scrapes each server twice a second, and labels it with its role."""
    targets = [
        {"targets": [server.url.removeprefix("http://")], "labels": {"role": role}}
        for role, server in servers.items()
    ]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "baton", "honor_labels": True, "static_configs": targets}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    with (
        log.open("wb") as stream,
        subprocess.Popen(
            [program("prometheus"), *flags, f"--web.listen-address={address}"], stderr=stream
        ) as process,
        Prometheus(base_url=f"http://{address}", trust_env=False, timeout=30) as client,
    ):

        def has_scraped():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                is_ready = client.get("/-/ready").status_code == 200
                return is_ready and client.values("up") == [1] * len(servers)

        try:
            until(has_scraped, limit_secs=60)
            yield client
        finally:
            process.terminate()
