"""The one place that wires the proxy's parts together."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from importlib import metadata
from typing import TYPE_CHECKING, Any

import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from baton_proxy.config.watch import ConfigWatch
from baton_proxy.dialects.table import ROUTES, find_route, meant_by
from baton_proxy.fleet.adapters import Adapters
from baton_proxy.fleet.discovery.sources import Job, Named, named_pools, sources
from baton_proxy.fleet.engine import BOTH, Engine, Pool, Role, started_for
from baton_proxy.fleet.health import Health
from baton_proxy.fleet.kv_events import Subscriber, read_sources
from baton_proxy.fleet.membership import Membership
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import read_report
from baton_proxy.fleet.scraper import Scraper
from baton_proxy.formats import errors
from baton_proxy.loop.jobs import every, in_background, keep_running
from baton_proxy.loop.lateness import watch_lag
from baton_proxy.replicas import link
from baton_proxy.replicas.accounts import Accounts
from baton_proxy.replicas.dialling import Dialler
from baton_proxy.replicas.jobs import SharedDriver
from baton_proxy.replicas.joining import Joining
from baton_proxy.replicas.messages import Ping
from baton_proxy.replicas.overview import Overview
from baton_proxy.replicas.peers import Peers
from baton_proxy.request.budget import RetryBudget
from baton_proxy.request.crashes import Crashes
from baton_proxy.request.exchange import exchange
from baton_proxy.request.lease import release_orphans
from baton_proxy.request.move import follow_leavers
from baton_proxy.request.quarantine import Quarantine
from baton_proxy.request.services import Services
from baton_proxy.request.transfers import TransferOutcomes
from baton_proxy.routing.policy import make_policy
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.queue.waiting import Bounds
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.world import Rules
from baton_proxy.server.adapters import add_adapter_routes
from baton_proxy.server.admin import PROBE_PATHS, add_admin_routes, is_admin_path
from baton_proxy.server.caller import SERVER_SEND, Caller
from baton_proxy.server.docs import Docs
from baton_proxy.server.drain import Drain
from baton_proxy.server.keys import Keys
from baton_proxy.server.page import add_status_routes
from baton_proxy.server.uploads import BodyMemory
from baton_proxy.server.uvicorn_parts import limited_protocol
from baton_proxy.server.workers import add_worker_routes
from baton_proxy.settings import Settings, Targets
from baton_proxy.simulation.profile import learnt_profiles
from baton_proxy.teams.team import HEADER_NAMES, Teams
from baton_proxy.telemetry import access
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.status import Status
from baton_proxy.upstream.calls import CallError, Calls
from baton_proxy.upstream.connection_pool import PooledClient
from baton_proxy.upstream.control import ControlClient
from baton_proxy.upstream.endpoint import tls_context

if TYPE_CHECKING:
    from baton_proxy.telemetry.tracing import Tracing

# Longer than clients and load balancers keep an idle connection, so that they are the ones to close
# it, and never send a request into one that is closing.
_IDLE_SECS = 75


class Proxy:
    """The ASGI application. Inference routes bypass FastAPI, which serves all the others."""

    _services: Services  # once it runs

    def __init__(
        self, settings: Settings, is_ready: Callable[[Fleet], bool] = Fleet.has_healthy
    ) -> None:
        """Build the proxy's parts. Raises `ValueError` for a setting that cannot work."""
        self.settings = settings
        self.fleet = Fleet()
        self.membership = Membership(self.fleet)
        self.adapters = Adapters(self.fleet)
        self._named = Named(self.membership)
        self._sources = sources(settings, self.membership, self._named)
        self.teams = Teams()
        self.metrics = Metrics(self.fleet, self.teams)
        split_paths = (route.path for route in ROUTES.values() if route.limit_keys)
        self.metrics.begin_at_zero(split_paths, (reason.value for reason in Unsplit))
        self.keys = Keys(settings)
        self.config = ConfigWatch(settings, self.keys, self._apply)
        self.drain = Drain()
        self._is_ready = is_ready
        self._engine_tls = tls_context(settings.engine_ca_file)
        _check_certificate(settings)
        self.scheduler = Scheduler(self.fleet, Rules())
        self._transfers = TransferOutcomes(self.scheduler.world.pairs, self.scheduler.world.links)
        self.fleet.on_lost.append(self._transfers.forget)
        self.status = Status(self.metrics)
        self._join_replicas()
        self._follow(settings)
        self._kv_events = Subscriber(
            read_sources(settings.kv_event_source),
            settings.kv_events_port if settings.kv_events else None,
            self.scheduler.world.caches.blocks.apply,
        )
        self._root = f"/{root}" if (root := settings.root_path.strip("/")) else ""
        self._admin = FastAPI(lifespan=self._lifespan, openapi_url=None)
        add_admin_routes(
            self._admin,
            self.fleet,
            self.keys,
            self.metrics,
            self.teams,
            lambda: not self._obstacle(),
            lambda: self.settings,
        )
        add_worker_routes(
            self._admin, self.fleet, self.membership, self.keys, self._overview, self._ask_role
        )
        add_status_routes(self._admin, self.keys, self._describe)
        self._add_engines_routes()
        self._tracing = _tracing(settings.otlp_traces_endpoint)
        self._with_cors = CORSMiddleware(
            self._dispatch,
            allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_allowed_origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", *HEADER_NAMES],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._admin(scope, receive, send)
            return
        if self._root and f"{scope['path']}/".startswith(f"{self._root}/"):
            scope["path"] = scope["path"].removeprefix(self._root)
        path = scope["path"] = scope["path"].rstrip("/") or "/"
        if scope["method"] == "HEAD":  # the server leaves the body out, as its own scope says
            scope = {**scope, "method": "GET"}
        admin_port, is_admin = self.settings.admin_port, is_admin_path(path)
        if (
            admin_port
            and path not in PROBE_PATHS
            and not (path == "/metrics" and self.settings.public_load_metrics)
            and is_admin != (scope["server"][1] == admin_port)
        ):
            await Caller(scope, receive, send).refuse(errors.not_found())
        # Loopback opens the admin routes, so no web page may read them.
        elif not is_admin and b"origin" in dict(scope["headers"]):
            await self._with_cors({**scope, SERVER_SEND: send}, receive, send)
        else:
            await self._dispatch(scope, receive, send)

    def server_config(self) -> uvicorn.Config:
        settings = self.settings
        return uvicorn.Config(
            self,
            host=settings.host,
            port=settings.port,
            loop="uvloop",
            http=limited_protocol(
                settings.max_header_size,
                settings.read_timeout_secs,
                settings.write_timeout_secs,
                self._upgrade,
            ),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # or a header could make a remote caller look local
            timeout_keep_alive=_IDLE_SECS,
            timeout_graceful_shutdown=settings.drain_secs,
            ssl_certfile=settings.ssl_certfile or None,
            ssl_keyfile=settings.ssl_keyfile or None,
        )

    def _add_engines_routes(self) -> None:
        """Add the routes of vLLM's that the proxy answers with the engines' help."""
        app, reach_peers = self._admin, lambda: self.peers.ask_all(Ping(), type(None))

        def calls() -> Calls:
            return self._services.calls

        def serves(path: str) -> bool:
            is_own = path in (getattr(route, "path", None) for route in app.routes)
            return find_route(path) is not None or (is_own and not is_admin_path(path))

        add_adapter_routes(app, self.fleet, self.adapters, self.keys, calls, reach_peers)
        Docs(self.fleet, calls, serves, self._root).add_routes(app)

    def _join_replicas(self) -> None:
        """Build the parts that replicas share. Without peers, each works as it would alone."""
        settings, metrics, scheduler = self.settings, self.metrics, self.scheduler
        name = f"{socket.gethostname()}:{settings.admin_port or settings.port}"
        peers = self.peers = Peers(name, metadata.version("baton-pd"), time.time, _call_later)
        self._dialler = Dialler(settings.peer, peers, self.keys.for_peers)
        self._joining = Joining(
            peers, self.fleet, self.membership, self.adapters, scheduler.world.caches
        )
        self._driver = SharedDriver(scheduler, time.monotonic, peers)
        self._driver.on_transfer = self._transfers.note_ticket
        self.drain.on_begun = peers.step_down
        overview = self._overview = Overview(peers, self._dialler, scheduler, self.status)
        overview.open_requests = self.drain.requests.__len__
        overview.own_warnings = lambda: [
            f"{problem}." for problem in (self.config.problem, *self.keys.problems) if problem
        ]
        metrics.wanted, metrics.queued_for = overview.wanted, overview.queued_for
        metrics.queued.set_function(scheduler.waiting.__len__)
        metrics.replicas.set_function(lambda: 1 + len(peers.linked))
        metrics.decides.set_function(lambda: peers.decider is None)
        if not settings.peer:
            self._joining.is_done.set()

    def _upgrade(self, path: bytes, offer: bytes, transport: asyncio.Transport) -> link.Link | None:
        is_admin_port = self.settings.admin_port in (0, transport.get_extra_info("sockname")[1])
        return (
            self._dialler.accept(transport, offer) if path == link.PATH and is_admin_port else None
        )

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (route := find_route(scope["path"])) is None:
            if meant := meant_by(path := scope["path"]):
                await Caller(scope, receive, send).refuse(errors.wrong_base_url(path, meant))
            else:
                await self._admin(scope, receive, send)
            return
        self.drain.requests.add(task := asyncio.current_task())
        try:
            if not self._joining.is_done.is_set():
                await self._joining.is_done.wait()
            await exchange(self._services, route, Caller(scope, receive, send))
        finally:
            self.drain.requests.discard(task)

    def _obstacle(self) -> str:
        """Say why the proxy is not ready, or return "" if it is."""
        fleet = self.fleet
        engines = [e for r in self._services.answering_roles for e in fleet.able(r) if e.takes(r)]
        has_pools = all(fleet.pool(role) for role in Role)  # which may have been swapped
        if self.drain.has_begun:
            return "The proxy is shutting down."
        if not engines:
            return f"No {'decode ' * fleet.has_healthy()}engine is ready."
        if has_pools and all(engine.role_mismatch for engine in engines):
            return f"The pools are swapped. {engines[0].url}: {engines[0].role_mismatch}."
        if not self._joining.is_done.is_set():
            return "The proxy is joining the other replicas."
        return (
            "" if self._is_ready(fleet) else "The cluster is starting, or lacks one of its pools."
        )

    def _apply(self, settings: Settings, keys: Keys) -> None:
        """Apply reloaded settings. Requests that have begun keep those that they began with."""
        if settings.log_level != self.settings.log_level:
            logging.getLogger().setLevel(settings.log_level.upper() or logging.INFO)
        self.settings = settings
        self.keys.adopt(keys)
        self._named.set(settings)
        self._follow(settings)
        self._services = dataclasses.replace(
            self._services, settings=settings, answering_roles=_answering_roles(settings)
        )

    def _follow(self, settings: Settings) -> None:
        rules = self.scheduler.world.rules = _rules(settings)
        self.scheduler.waiting.bounds = _queue_bounds(settings)
        self.teams.follow(settings, time.monotonic())
        self.fleet.expected = named_pools(settings)
        self.fleet.expected_models = settings.expect_model
        self.metrics.set_targets(rules.targets, bool(rules.model_targets))
        self._overview.follow(settings)

    async def _ask_role(self, url: str) -> Pool | None:
        calls, engine = self._services.calls, Engine(url, BOTH)
        try:
            return started_for(read_report(await calls.metrics(engine)))
        except CallError:
            return None
        finally:
            calls.forget(engine)

    async def _describe(self, request_id: str) -> dict[str, Any]:
        status = await self._overview.describe(request_id, self._obstacle, self.membership.problems)
        for model, profile in learnt_profiles(self.scheduler).items():
            status["models"][model]["costs"] = profile
        return status

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(access.flush)  # uvicorn then raises the signal again, which is fatal
            stack.callback(self._transfers.expire, math.inf)
            legs = stack.enter_context(contextlib.closing(PooledClient(self._engine_tls)))
            controls = await stack.enter_async_context(contextlib.aclosing(ControlClient()))
            calls = Calls(self.keys.for_engines, self._engine_tls)
            stack.callback(calls.close)
            if self._tracing:
                stack.push_async_callback(asyncio.to_thread, self._tracing.close)
            self.fleet.on_removed += [legs.forget, calls.forget]

            def note_report(engine: Engine) -> None:
                release_orphans(engine, controls)
                self._services.driver.tell(Scheduler.note_report, engine)
                if (report := engine.work.report) is not None:
                    self._transfers.note_report(engine, report, time.monotonic())

            ranks = self.membership.note_ranks, self.settings.intra_node_data_parallel_size
            scraper = Scraper(self.fleet, calls, note_report, *ranks)
            self._services = self._make_services(legs, calls, controls, scraper)
            lag = functools.partial(watch_lag, self.metrics.loop_lag.observe)
            transfers = self._transfers
            jobs: tuple[Job, ...] = (
                self.keys.follow_files,
                self.config.run,
                self.membership.run,
                functools.partial(every, 1.0, self.metrics.attainment.sample),
                functools.partial(every, 1.0, self.status.sample),
                functools.partial(every, 1.0, self._overview.warn_of_targets),
                functools.partial(every, 1.0, lambda: transfers.expire(time.monotonic())),
                functools.partial(follow_leavers, self.fleet),
                lag,
            )
            dialler, joining = self._dialler, self._joining
            joined = functools.partial(joining.wait_for, lambda: dialler.has_tried_all)
            of_replicas: tuple[Job, ...] = (dialler.run, joining.run, joined)
            async with (
                in_background(*map(keep_running, (*jobs, *self._sources))),
                self.fleet.tending(self._kv_events.follow),
                self._services.health.watching(self.fleet),
                self.fleet.tending(scraper.follow),
                self.fleet.tending(functools.partial(self.adapters.follow, calls)),
                in_background(*map(keep_running, of_replicas)),
            ):
                yield

    def _make_services(
        self,
        legs: PooledClient,
        calls: Calls,
        controls: ControlClient,
        scraper: Scraper,
    ) -> Services:
        settings = self.settings
        interval_secs = settings.health_check_interval_secs
        health = Health(calls, interval_secs, settings.stall_secs, legs.cut, scraper.read)
        scraper.on_doubt = health.look_at
        return Services(
            settings=settings,
            keys=self.keys,
            teams=self.teams,
            accounts=Accounts(self.teams, self.peers),
            drain=self.drain,
            fleet=self.fleet,
            scheduler=self.scheduler,
            driver=self._driver,
            transfers=self._transfers,
            answering_roles=_answering_roles(settings),
            legs=legs,
            calls=calls,
            controls=controls,
            health=health,
            scraper=scraper,
            bodies=self._make_body_memory(),
            resuming=asyncio.Lock(),
            budget=RetryBudget(),
            crashes=Crashes(self.peers, self._driver),
            quarantine=Quarantine(settings.quarantine_secs, self.peers),
            metrics=self.metrics,
            start_trace=self._tracing.start if self._tracing else None,
            status=self.status,
        )

    def _make_body_memory(self) -> BodyMemory:
        bodies = BodyMemory(max(self.settings.body_memory_size, 2 * self.settings.max_payload_size))
        self.metrics.body_bytes.set_function(lambda: bodies.total_bytes - bodies.free_bytes)
        self.metrics.waiting_uploads.set_function(lambda: bodies.waiting)
        return bodies


def _call_later(secs: float, action: Callable[[], None]) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(secs, action)


def _rules(settings: Settings) -> Rules:
    policies = {
        Role.PREFILL: make_policy(settings.prefill_policy or settings.policy),
        Role.DECODE: make_policy(settings.decode_policy or settings.policy),
    }
    targets, by_model = Targets.given_in(settings), Targets.by_model(settings)
    return Rules(policies, settings.min_prefill_tokens, targets, not settings.no_fetch, by_model)


def _answering_roles(settings: Settings) -> tuple[Role, ...]:
    return (Role.DECODE,) if settings.no_prefill_fallback else (Role.DECODE, Role.PREFILL)


def _queue_bounds(settings: Settings) -> Bounds:
    return Bounds(settings.queue_size, settings.queue_timeout_secs, not settings.no_load_shedding)


def _tracing(endpoint: str) -> "Tracing | None":
    if not endpoint:
        return None
    try:
        from baton_proxy.telemetry.tracing import Tracing

        return Tracing(endpoint)
    except ImportError as error:
        raise ValueError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}); install Baton with its "
            "`tracing` extra"
        ) from None


def _check_certificate(settings: Settings) -> None:
    """Check the TLS certificate now, since uvicorn would fail later and with a traceback."""
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile or None, "")
        except OSError as error:
            raise ValueError(
                f"cannot use --ssl-certfile and --ssl-keyfile, which must be a PEM certificate "
                f"and its unencrypted key: {error}"
            ) from None
