"""One data-parallel rank of a real server that has several behind its port."""

import copy

import httpx


def rank_of(server, number):
    """A server as if it had only this rank: requests go to it, and the others' series are gone."""

    def keep_own_series(response):
        if response.url.path == "/metrics":
            lines = response.read().splitlines()
            response._content = b"\n".join(n for n in lines if b'engine="%d"' % number in n)

    rank, headers = copy.copy(server), {"x-data-parallel-rank": str(number)}
    hooks = {"response": [keep_own_series]}
    rank.http = httpx.Client(base_url=server.url, headers=headers, event_hooks=hooks, timeout=120)
    rank.client = server.client.with_options(default_headers=headers, timeout=120)
    return rank
