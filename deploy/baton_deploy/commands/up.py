"""`baton up`: the engines and the proxy on one machine, until a signal stops them."""

import asyncio
import dataclasses
import json
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click
import httpx
import uvloop

from baton_connector.wire.address import Address
from baton_connector.wire.signing import SECRET_VARIABLE
from baton_deploy.commands.engine import NONE, choose_connector, spread, warn_if_too_large
from baton_deploy.commands.offload_server import OwnServer
from baton_deploy.commands.race import try_engines
from baton_deploy.commands.sample import show_sample
from baton_deploy.commands.serve import (
    EmbeddedServer,
    build_proxy,
    check_started,
    listen,
    prepare_process,
)
from baton_deploy.launch import cpu, gpus, machine, model, rbln
from baton_deploy.launch.facts import Facts
from baton_deploy.launch.flags import local_ranks, read_flags
from baton_deploy.launch.offload import VARIABLE_PREFIX, Offload
from baton_deploy.launch.process import EngineProcess, log_end, stop_all
from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.settings import Settings

_POLL_SECS = 0.25
_NOT_FOR_ENGINES = (
    VARIABLE_PREFIX,  # a decode engine would refuse these; the others get flags instead
    "BATON_NPUS",  # they get what follows from it
    "BATON_DRAIN_SECS",  # the proxy's: by the time that the engines stop, it has drained
)


def run(
    settings: Settings,
    model_name: str,
    counts: Mapping[Pool, int],
    vllm_flags: Sequence[str],
    offload: Offload | None,
    weights_id: str,
    devices: int | None,
    connector: str,
    races: bool,
) -> None:
    prepare_process(logging.WARNING)
    # No engine runs yet, so Ctrl-C need not wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with listen(settings) as listener:
        machine.check_vllm()
        npus, num_engines = rbln.find_npus(), sum(counts.values())
        named = {"weights_id": weights_id} if weights_id else {}
        facts, connector = choose_connector(connector, model_name, named, vllm_flags, offload, npus)
        if connector == NONE:  # a prefill engine would have nothing to do
            counts, offload = {BOTH: num_engines}, None
        hardware = npus or gpus.find_gpus()
        environment = _engine_environment(settings.engine_api_key) | {"BATON_CONNECTOR": connector}
        vllm_flags, environment = spread(devices, hardware, vllm_flags, environment)
        if weights_id:
            environment["BATON_WEIGHTS_ID"] = weights_id
        if offload:
            offload.check(npus, vllm_flags)
        own_server = offload if offload and offload.needs_server(npus) else None
        offload_gb, cache_bytes = own_server.gb if own_server else 0, 0
        given = read_flags(vllm_flags)
        num_ranks = len(local_ranks(given))  # each has its own weights and cache
        if not hardware:
            environment = cpu.share_out(num_engines * num_ranks, environment)
            cache_bytes = cpu.cache_bytes(environment)
        if not npus:
            machine.check_memory(num_engines * num_ranks, cache_bytes, 0, offload_gb)
        shares: Sequence[gpus.Share | Mapping[str, str]] = ()
        if hardware:
            shares = hardware.share_out(num_engines, vllm_flags, environment)
        ports = num_ranks if given.data_parallel_multi_port_external_lb else 1
        engines = [EngineProcess(role, i, ports) for role, n in counts.items() for i in range(n)]
        cluster = _Cluster(settings, engines, environment.get("VLLM_API_KEY", ""), listener)
        cluster.offload, cluster.starts_lmcache = offload, own_server is not None
        cluster.races = races
        if npus:
            warn_if_too_large(npus, model_name, vllm_flags, environment)
        if not model.is_in_store(model_name):
            click.echo(f"Fetching {model_name}")
            folder = model.fetch(model_name)
            if not hardware:
                weights_bytes = model.float32_bytes(folder)
                machine.check_memory(
                    num_engines * num_ranks, cache_bytes, weights_bytes, offload_gb
                )
        _assign_devices(engines, shares, npus, model_name, vllm_flags, environment, facts)
        uvloop.run(cluster.run(model_name, vllm_flags, environment, str(hardware or "CPU")))


def _assign_devices(
    engines: Sequence[EngineProcess],
    shares: Sequence[gpus.Share | Mapping[str, str]],
    npus: rbln.Npus | None,
    model_name: str,
    vllm_flags: Sequence[str],
    environment: Mapping[str, str],
    facts: Facts,
) -> None:
    for engine, share in zip(engines, shares, strict=False):  # there are no shares on CPUs
        if isinstance(share, gpus.Share):
            engine.gpus = share
            click.echo(f"  {engine.name} gets {share}")
        elif npus:
            engine.npus = share
            summary = npus.choose(engine.role, model_name, vllm_flags, environment, facts).summary
            click.echo(f"  {engine.name} gets NPU {', '.join(share.values())}: {summary}")


def _engine_environment(engine_key: str) -> dict[str, str]:
    return {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        SECRET_VARIABLE: secrets.token_hex(32),
        **{k: v for k, v in os.environ.items() if not k.startswith(_NOT_FOR_ENGINES)},
        **({"VLLM_API_KEY": engine_key} if engine_key else {}),
    }


def _start_failure(engine: EngineProcess, probed: Sequence[Engine]) -> str | None:
    if engine.has_exited():
        return f"failed to start {engine.describe_exit()}"
    # An engine that passes /health and will not list its models does not mend by waiting.
    problems = (each.problem or "" for each in probed)
    return next((f"started, but {p}." for p in problems if p.startswith("/v1/models")), None)


class _Cluster:
    def __init__(
        self,
        settings: Settings,
        engines: Sequence[EngineProcess],
        engine_key: str,
        listener: socket.socket,
    ) -> None:
        self._engines = engines
        self._listener = listener
        self._sample_passed = False
        self.offload: Offload | None = None
        self.starts_lmcache = self.races = False
        self._lmcache: OwnServer | None = None
        self._endpoints: dict[str, str] = {}  # of KV events, by URL
        if settings.kv_events:  # in a folder that only this user can enter, as they hold prompts
            self._sockets = tempfile.TemporaryDirectory(
                prefix="baton-", dir=machine.socket_folder()
            )
            # Only to an endpoint with "inproc" in it does vLLM add a rank's suffix, and not fail.
            self._endpoints = {
                url: f"ipc://{self._sockets.name}/inproc-{engine.name}" + f"_dp{rank}" * (rank > 0)
                for engine in engines
                for rank, url in enumerate(engine.urls)
            }
        urls = {r: tuple(url for e in engines if e.role is r for url in e.urls) for r in POOLS}
        settings = dataclasses.replace(
            settings,
            kv_event_source=tuple(map("=".join, self._endpoints.items())),
            prefill=urls[Role.PREFILL],
            decode=urls[Role.DECODE],
            engine=urls[BOTH],
            engine_api_key=engine_key,
            overrides=settings.overrides | {"engine_api_key"},
        )
        self._proxy = build_proxy(settings, self._is_ready)
        self._server = EmbeddedServer(self._proxy.server_config())

    async def run(
        self, model_name: str, vllm_flags: Sequence[str], environment: Mapping[str, str], where: str
    ) -> None:
        serving = asyncio.create_task(self._server.serve([self._listener]))
        running = asyncio.create_task(self._run_engines(model_name, vllm_flags, environment, where))
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, running)
        try:
            await asyncio.wait([serving, running], return_when=asyncio.FIRST_COMPLETED)
            self._server.stop()
            await serving
        finally:
            stop_all(self._engines)
            if self._lmcache:
                self._lmcache.close()
        if not running.cancelled():  # no signal came, so the engines or the proxy failed
            if running.done():
                running.result()
            check_started(self._server)
        click.echo("\nStopped the proxy and every engine.")

    def _on_signal(self, running: "asyncio.Task[None]") -> None:
        # A second signal gives up on the requests that are still running.
        self._server.hurry_if_stopping()
        running.cancel()

    def _is_ready(self, fleet: Fleet) -> bool:
        return self._sample_passed and all(fleet.has_healthy(role) for role in Role)

    async def _run_engines(
        self, model_name: str, vllm_flags: Sequence[str], environment: Mapping[str, str], where: str
    ) -> None:
        logs = Path(tempfile.mkdtemp(prefix="baton-"))
        click.echo(
            f"Starting {len(self._engines)} vLLM engines on {where}; their logs are in {logs}"
        )
        offload_flags = await self._start_offloading(logs / "lmcache.log")

        def start(engine: EngineProcess) -> None:
            engine.flags = () if engine.role is Role.DECODE else offload_flags
            engine.start(model_name, [*self._event_flags(engine), *vllm_flags], environment, logs)

        await self._start_engines(start)
        host, port = self._listener.getsockname()[:2]
        address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        url = f"{self._proxy.settings.scheme}://{address}"
        try:
            sample = await show_sample(self._proxy, url)
        except httpx.HTTPError as error:
            raise click.ClickException(
                f"The sample prompt failed ({error!r}); the engines' logs are in {logs}."
            ) from None
        if sample.is_generated:
            await try_engines(self._proxy, url, self.races)
        self._sample_passed = True
        click.echo(f"The status page is at {url}/\n")
        if sample.command:
            click.echo(f"Try it:\n\n{sample.command}\n")
        click.echo(f"Serving on {url}. Ctrl-C stops the proxy and every engine.")
        await self._watch_engines()

    def _event_flags(self, engine: EngineProcess) -> list[str]:
        events = {"enable_kv_cache_events": True, "endpoint": self._endpoints.get(engine.urls[0])}
        return ["--kv-events-config", json.dumps(events)] if self._endpoints else []

    async def _start_offloading(self, log: Path) -> list[str]:
        """Return the flags of the engines that prefill. They share one server."""
        if not (self.offload and self.starts_lmcache):
            return self.offload.flags() if self.offload else []
        self._lmcache = OwnServer(self.offload, log)
        if not await asyncio.to_thread(self._lmcache.has_started):
            raise click.ClickException(f"LMCache failed to start. {log_end(log)}")
        click.echo(f"  LMCache is ready at {self._lmcache.address}")
        return self._lmcache.offload.flags()

    async def _start_engines(self, start: Callable[[EngineProcess], None]) -> None:
        began, shown = time.monotonic(), 0
        is_terminal = sys.stdout.isatty()
        erase = "\r\x1b[K" if is_terminal else ""
        waiting = list(self._engines)
        started: list[EngineProcess] = []
        while waiting:
            # vLLM sizes its cache by how a GPU's free memory changes while it starts, so engines
            # that share one start in turn.
            for place, engine in enumerate(waiting):
                if engine not in started and not any(map(engine.shares_gpus_with, waiting[:place])):
                    start(engine)
                    started.append(engine)
            await asyncio.sleep(_POLL_SECS)
            secs = int(time.monotonic() - began)
            for engine in started:
                if failure := _start_failure(engine, self._probed(engine)):
                    click.echo(erase, nl=False)
                    raise click.ClickException(f"Engine {engine.name} {failure}")
            for engine in [e for e in waiting if all(each.is_healthy for each in self._probed(e))]:
                waiting.remove(engine)
                where = ", ".join(engine.urls)
                click.echo(f"{erase}  {engine.name} is ready at {where} after {secs} s")
            if waiting and secs >= shown + (1 if is_terminal else 10):
                shown, names = secs, ", ".join(engine.name for engine in waiting)
                click.echo(f"{erase}  waiting for {names}: {secs} s", nl=not is_terminal)

    def _probed(self, engine: EngineProcess) -> list[Engine]:
        """Return the engine as the proxy sees it, which is once for each data-parallel rank."""
        return [each for each in self._proxy.fleet if each.server_url in engine.urls]

    async def _watch_engines(self) -> None:
        """Report each death, and serve on with what is left."""
        alive = list(self._engines)
        while alive:
            await asyncio.sleep(_POLL_SECS)
            for engine in [engine for engine in alive if engine.has_exited()]:
                alive.remove(engine)
                click.echo(f"Engine {engine.name} has stopped {engine.describe_exit()}", err=True)
                engine.signal_all(signal.SIGKILL)  # or its workers would keep their memory
        raise click.ClickException("Every engine has stopped.")
