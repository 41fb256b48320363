"""What is to be checked, and how each server is dialled."""

import asyncio
import contextlib
import ssl
from dataclasses import dataclass, replace

import httpx

from baton_connector.wire.address import is_loopback
from baton_deploy.check.calls import Server
from baton_deploy.check.engine import Engine
from baton_deploy.check.findings import Fault
from baton_deploy.check.proxy import ProxyServers, Worker
from baton_proxy.fleet.discovery.dns import is_named, look_up
from baton_proxy.fleet.engine import POOLS, Pool, read_pool
from baton_proxy.fleet.report import read_reports
from baton_proxy.upstream.endpoint import rank_url, split_rank


@dataclass(frozen=True)
class Targets:
    """The servers to check. With a proxy, `engines` only gives host names for certificates."""

    proxy_url: str
    admin_url: str
    engines: list[tuple[Pool, str]]
    client_key: str
    admin_key: str
    engine_key: str
    engine_trust: ssl.SSLContext
    timeout_secs: float

    @property
    def proxy_trust(self) -> ssl.SSLContext | bool:
        # A proxy's certificate is seldom made out to loopback, where nobody else can listen in.
        hosts = (httpx.URL(url).host for url in (self.proxy_url, self.admin_url))
        return False if all(map(is_loopback, hosts)) else ssl.create_default_context()

    def servers(self, client: httpx.AsyncClient) -> ProxyServers:
        fix = "use a name that its certificate bears, and name its authority in SSL_CERT_FILE"
        return ProxyServers(
            Server(client, self.proxy_url, self.timeout_secs, self.client_key, "--api-key", fix),
            Server(client, self.admin_url, self.timeout_secs, self.admin_key, "--admin-key", fix),
        )

    async def find_engines(
        self, client: httpx.AsyncClient, workers: list[Worker] | None
    ) -> list[Engine]:
        """Return the proxy's engines if there is a proxy, and else those that were named."""
        names: dict[tuple[Pool, str], str] = {}
        for role, url in self.engines:
            if workers is None or url.startswith("https://"):
                names |= {(role, each): name for each, name in (await _addresses(url)).items()}
        listed = [(read_pool(each.worker_type), each.url) for each in workers or ()]
        found = names if workers is None else listed
        fix = "name its certificate's authority with --engine-ca-file, and use a name that it bears"
        shared = (self.timeout_secs, self.engine_key, "--engine-api-key", fix)
        servers = [
            (Server(client, url, *shared, names.get((role, split_rank(url)[0]), "")), role)
            for role in POOLS
            for url in dict.fromkeys(url for its_role, url in found if its_role is role)
        ]
        if workers is not None:  # which are ranks already
            return [Engine(*each) for each in servers]
        ranks = await asyncio.gather(*(_ranks(server) for server, _ in servers))
        return [Engine(e, role) for own, (_, role) in zip(ranks, servers, strict=True) for e in own]


async def _ranks(server: Server) -> list[Server]:
    """Expand a server into the data-parallel ranks behind its port, as the proxy does."""
    with contextlib.suppress(Fault):  # its own checks then tell what is wrong
        if (count := len(read_reports(await server.fetch("/metrics")))) > 1:
            return [replace(server, url=rank_url(server.url, rank)) for rank in range(count)]
    return [server]


async def _addresses(url: str) -> dict[str, str]:
    """Expand a host name into one URL for each address, as the proxy does, mapped to that name."""
    parsed = httpx.URL(url)
    name = parsed.raw_host.decode()
    with contextlib.suppress(OSError, UnicodeError):  # dialling it then tells what is wrong
        if is_named(url) and len(addresses := await asyncio.to_thread(look_up, name)) > 1:
            return {str(parsed.copy_with(host=address)): name for address in sorted(addresses)}
    return {url: ""}
