"""Real vLLM engines and a real proxy, as processes."""

import contextlib
import functools
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import httpx

from baton_deploy.launch.cpu import CPU_ENVIRONMENT
from baton_deploy.launch.releases import server_module
from tests.support.metrics import Scrape
from tests.support.waiting import free_port, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Write a long story that begins: Once upon a time there was a"  # it goes on on any route
ROOT = Path(__file__).parents[2]
BATON = (sys.executable, "-m", "baton_deploy")
NEVER_REFUSE = ("--no-load-shedding",)  # what CPU engines can keep up with depends on the machine

_ENVIRONMENT = {
    **CPU_ENVIRONMENT,
    "BATON_KV_SECRET": "a secret for tests",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc, which reaches `Saboteur`
}
_WORDS = (
    "the river ran past an old mill where seven workers sang about bread and rain while "
    "children counted boats under a yellow moon near their quiet village school"
)


class Host(NamedTuple):
    address: str
    prefix: tuple = ()  # of the commands that run there


LOOPBACK = Host("127.0.0.1")


def on_path(folder):
    """The variable that puts a folder before the rest of Python's path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


class Server:
    def __init__(
        self, command, log, ready_path="/health", model=MODEL, variables=(), host=LOOPBACK
    ):
        port = free_port()
        self.url, self.log, self.model = f"http://{host.address}:{port}", log, model
        self._ready_path = ready_path
        own = {"VLLM_HOST_IP": host.address, **dict(variables)}
        with log.open("wb") as stream:
            self.process = subprocess.Popen(
                [*host.prefix, *command, "--host", host.address, "--port", str(port)],
                env={**os.environ, **_ENVIRONMENT, **on_path(ROOT), **own},
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.http = httpx.Client(base_url=self.url, timeout=300)

    @functools.cached_property
    def client(self):
        import openai  # here, since every process that collects the tests would pay for it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def wait_until_ready(self, path=None):
        path = path or self._ready_path

        def is_ready():
            assert self.process.poll() is None, "it has exited"
            with contextlib.suppress(httpx.TransportError):
                if self.http.get(path).status_code != 200:
                    return False
                # A proxy is ready with one engine, while it may still be meeting the others.
                return path != "/readiness" or "not probed" not in self.http.get("/workers").text

        try:
            until(is_ready, limit_secs=800)
        except AssertionError as error:  # the log's folder may be gone by the time it is reported
            tail = self.log.read_text()[-6000:]
            raise AssertionError(f"{self.log.name} is not ready: {error}\n{tail}") from None
        return self

    def ticket(self, prompt):
        """Drive a prefill leg as another router would: with no lease id."""
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        answer = self.http.post("/v1/completions", json=body).raise_for_status()
        return answer.json()["kv_transfer_params"]

    def metrics(self):
        return Scrape(self.http.get("/metrics").text)

    def sabotage(self, method, *args):
        """Call a method of `Saboteur` in each rank."""
        response = self.http.post("/collective_rpc", json={"method": method, "args": args})
        return response.raise_for_status().json()["results"]

    def tokens(self, seed, count):
        """A prompt of exactly `count` tokens, which shares no block with another seed's."""
        body = {"prompt": prose(seed, count), "add_special_tokens": False}
        return self.http.post("/tokenize", json=body).raise_for_status().json()["tokens"][:count]

    def close(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()
        self.client.close()


def prose(seed, num_words):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=num_words))


def plain_engine(log, model=MODEL, context=4096, flags=(), variables=(), host=LOOPBACK):
    """One vLLM server with nothing of Baton's: the reference for every answer."""
    command = [sys.executable, "-m", server_module(), "--model", model]
    command += ["--dtype", "float32", "--max-model-len", str(context), "--enforce-eager"]
    command += ["--enable-prompt-tokens-details", *flags]
    return Server(command, log, model=model, variables=variables, host=host)


def baton_engine(log, role, *vllm_flags, model=MODEL, lease_secs=30, flags=(), host=LOOPBACK):
    command = [*BATON, "engine", "--role", role, "--model", model, "--lease-secs", str(lease_secs)]
    command += flags
    command += ["--", "--worker-extension-cls", "tests.support.real.saboteur.Saboteur", *vllm_flags]
    return Server(command, log, model=model, host=host)


def proxy(log, prefill, decode, *flags):
    command = [*BATON, "serve", "--prefill", prefill.url, "--decode", decode.url]
    command += ["--min-prefill-tokens", "0", *NEVER_REFUSE, *flags]
    return Server(command, log, ready_path="/readiness", model=decode.model)


def started(stack, server):
    """Wait until a server is ready, and stop it when the `ExitStack` closes."""
    return stack.enter_context(contextlib.closing(server)).wait_until_ready()


def linked_proxies(stack, command, logs, count, way_to=lambda server: server.url):
    """Start replicas, each of which dials those before it. The first one decides."""
    servers = []
    for number in range(count):
        peers = [f"--peer={way_to(each)}" for each in servers]
        key = {"BATON_ADMIN_KEY": "the-admin-key"}
        server = Server([*command, *peers], logs / f"proxy-{number}", "/readiness", variables=key)
        servers.append(started(stack, server))
    return servers
