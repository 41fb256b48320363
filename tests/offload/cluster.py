"""A cluster under `baton up`, and what its prefill engines load."""

import contextlib
import re
import signal

import httpx

from tests.support.deployed.up import Up
from tests.support.engines import BATON, Server


class Running(Server):
    """A server that `baton up` has started."""

    def __init__(self, url, model):
        self.url, self.model = str(url).rstrip("/"), model
        self.http = httpx.Client(base_url=url, timeout=300)


@contextlib.contextmanager
def baton_up(folder, model, *arguments, **variables):
    """Yield the command, its proxy, and its engines by name. Ctrl-C must leave nothing running."""
    with contextlib.closing(Up(BATON, folder, "--model", model, *arguments, **variables)) as up:
        up.wait_for("Serving on")
        found = re.findall(r"(\S+) is ready at (http\S+)", up.output)
        yield up, Running(up.http.base_url, model), {n: Running(url, model) for n, url in found}
        up.process.send_signal(signal.SIGINT)
        assert up.wait_for_exit() == 0
        assert up.survivors() == []
        assert "has stopped" not in up.output


def loaded_by(prefill, action):
    def total():
        by_source = "vllm:prompt_tokens_by_source_total"
        return prefill.metrics()(by_source, source="external_kv_transfer")

    before = total()
    action()
    return total() - before
