"""HTTP calls to an engine or the proxy. Whatever goes wrong with one becomes a `Fault`."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import msgspec

from baton_deploy.check.findings import Fault
from baton_proxy.formats.headers import RANK_HEADER
from baton_proxy.upstream.endpoint import split_rank

_T = TypeVar("_T")
_CONNECT_SECS = 10.0
_MAX_QUOTED_CHARS = 300


class Refusal(Fault):
    """An answer with a status other than 200."""

    def __init__(self, code: int, cause: str, detail: str, fix: str) -> None:
        super().__init__(cause, detail, fix)
        self.code = code


def new_client(trust: ssl.SSLContext | bool) -> httpx.AsyncClient:
    # As the proxy dials: past any HTTP_PROXY, and on no connection that vLLM is about to close.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(verify=trust, trust_env=False, limits=limits)


@dataclass(frozen=True)
class Server:
    client: httpx.AsyncClient
    url: str
    timeout_secs: float
    key: str
    key_flag: str
    trust_fix: str  # how to make its certificate trusted
    name: str = ""  # the host name that `url` is one address of

    async def ask(
        self, path: str, shape: type[_T], body: dict[str, Any] | None = None, method: str = ""
    ) -> _T:
        data = await self.fetch(path, body, method=method)
        try:
            return msgspec.json.decode(data, type=shape)
        except (ValueError, RecursionError) as error:
            raise self.misread(path, str(error)) from None

    async def fetch(
        self, path: str, body: dict[str, Any] | None = None, request_id: str = "", method: str = ""
    ) -> bytes:
        method = method or ("GET" if body is None else "POST")
        with self._as_faults(path):
            request = self._request(method, path, body, request_id)
            # httpx's own limits are for each read, so a server could trickle for ever.
            response = await asyncio.wait_for(self.client.send(request), self.timeout_secs)
        if response.status_code != 200:
            raise self._refusal(path, response)
        return response.content

    async def token_times(self, path: str, body: dict[str, Any]) -> AsyncGenerator[float, None]:
        """Yield the time of each event of a stream that has text."""
        with self._as_faults(path):
            request = self._request("POST", path, {**body, "stream": True}, "")
            request.extensions["timeout"]["read"] = self.timeout_secs
            async with contextlib.aclosing(
                await self.client.send(request, stream=True)
            ) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise self._refusal(path, response)
                async for line in response.aiter_lines():
                    if '"text"' in line:
                        yield time.monotonic()

    def misread(self, path: str, why: str) -> Fault:
        return Fault(
            "unreadable_answer",
            f"the answer of {self.url} to {path} cannot be used: {why[:_MAX_QUOTED_CHARS]}",
            "check that the URL is the right server's, and see its log",
        )

    @contextlib.contextmanager
    def _as_faults(self, path: str) -> Iterator[None]:
        try:
            yield
        except (asyncio.TimeoutError, httpx.ReadTimeout):
            raise Fault(
                "timeout",
                f"{self.url} gave no answer to {path} in {self.timeout_secs:g} s",
                "if it is busy or compiling, raise --timeout-secs; if not, it hangs: see its log",
            ) from None
        except (httpx.HTTPError, OSError, UnicodeError) as error:  # httpx lets TLS alerts through
            raise self._unreachable(error) from None

    def _request(
        self, method: str, path: str, body: dict[str, Any] | None, request_id: str
    ) -> httpx.Request:
        server_url, rank = split_rank(self.url)
        url = httpx.URL(server_url)
        named = url.copy_with(host=self.name) if self.name else url
        headers = {
            "host": named.netloc.decode(),
            "authorization": self.key and f"Bearer {self.key}",
            "x-request-id": request_id,
            RANK_HEADER.decode(): "" if rank is None else str(rank),
        }
        return self.client.build_request(
            method,
            server_url + path,
            json=body,
            headers={name: value for name, value in headers.items() if value},
            extensions={"sni_hostname": named.raw_host.decode()},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECS),
        )

    def _unreachable(self, error: Exception) -> Fault:
        root: BaseException = error
        while not isinstance(root, ssl.SSLError) and (inner := root.__cause__ or root.__context__):
            root = inner
        is_late = isinstance(error, httpx.TimeoutException)
        why = f"no connection in {_CONNECT_SECS:g} s" if is_late else str(root) or repr(error)
        detail = f"{self.url} cannot be reached: {why[:_MAX_QUOTED_CHARS]}"
        if isinstance(root, ssl.SSLCertVerificationError):
            return Fault("untrusted", detail, self.trust_fix)
        if isinstance(root, ssl.SSLError):
            fix = (
                "if it does not serve TLS, write http://; it must not ask for a client certificate"
            )
            return Fault("no_connection", detail, fix)
        fix = "check the URL, that the server has started, and that its port is open to this host"
        if not is_late and not isinstance(error, httpx.ConnectError):
            fix = "see whether it has died; if it serves TLS, write https://"
        return Fault("no_connection", detail, fix)

    def _refusal(self, path: str, response: httpx.Response) -> Refusal:
        code = response.status_code
        detail = f"{self.url} answered {path} with {code}"
        if code in (401, 403):  # not quoted, since some servers repeat the key
            fix = f"give the {'right ' if self.key else ''}key with {self.key_flag}"
            return Refusal(code, "wrong_key", detail, fix)
        if message := _message(response)[:_MAX_QUOTED_CHARS]:
            detail += f": {message}"
        fix = "see its log" if code >= 500 else "check that the URL is the right server's"
        return Refusal(code, "refused", detail, fix)


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return response.text.strip()
