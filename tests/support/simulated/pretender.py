"""An engine's HTTP face, for what `baton check` makes of servers that are odd or misconfigured."""

import contextlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import Ticket, requested_lease_id, write_ticket
from baton_connector.wire.traits import Traits
from tests.support.waiting import free_port


class Pretender:
    """Its answer follows from the last token. `pages` replaces a path's status and body."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        # The context leaves one length to check, which keeps the tests quick.
        self.model, self.context, self.key = "model", 19, None
        self.fingerprint = {"block_size": "16", "dtype": "float32"}
        self.has_metrics = self.has_details = self.recomputes = True
        self.outcome = "ok"  # of each ticket's first use
        self.bystanders = []  # outcomes of other clients' tickets, which come with each of ours
        self.shift = lambda has_loaded: 0.0  # of its log-probabilities
        self.pages, self.hosts = {}, set()
        self.live_leases = self.chunk_tokens = 0
        self._loads, self._spent, self._control_port = Counter(), set(), free_port()
        self._server = ThreadingHTTPServer((host, port), _Handler)
        self._server.pretender = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, headers, body):
        self.hosts.add(headers["host"])
        if self.key and path.startswith("/v1") and headers["authorization"] != f"Bearer {self.key}":
            return 401, f"{headers['authorization']} is wrong"
        if page := self.pages.get(path):
            return page() if callable(page) else page
        match path:
            case "/health":
                return 200, ""
            case "/v1/models":
                return 200, {"data": [{"id": self.model, "max_model_len": self.context}]}
            case "/tokenize":
                return 200, {"tokens": [len(word) for word in body["prompt"].split()]}
            case "/metrics":
                return 200, self._metrics() if self.has_metrics else ""
            case "/v1/completions":
                return self._complete(body)
        return 404, "Not Found"

    def _complete(self, body):
        prompt, count, params = body["prompt"], body["max_tokens"], body.get("kv_transfer_params")
        answer, has_loaded = {}, False
        if lease_id := requested_lease_id(params):
            ticket = Ticket("e", "127.0.0.1", self._control_port, lease_id, 30000, "", {})
            ticket = msgspec.structs.replace(ticket, fingerprint=self.fingerprint)
            answer["kv_transfer_params"] = write_ticket(ticket, NO_SECRET)
        elif params:
            ticket = params["baton"]
            outcome = "lease_gone" if ticket["lease_id"] in self._spent else self.outcome
            self._spent.add(ticket["lease_id"])
            peer = f"{ticket['host']}:{ticket['port']}"
            self._loads.update((peer, each) for each in (outcome, *self.bystanders))
            has_loaded = outcome == "ok"
            if not (has_loaded or self.recomputes):
                return 500, {"error": {"message": "Internal server error"}}
        ids, shift = range(prompt[-1] + 1, prompt[-1] + 1 + count), self.shift(has_loaded)
        tokens = [f"token_id:{each}" for each in ids]
        tops = [{token: -1 - shift} for token in tokens]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        if self.has_details:
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) * has_loaded}
        choice = {"logprobs": {"tokens": tokens, "top_logprobs": tops}}
        return 200, {"choices": [choice], "usage": usage, **answer}

    def _metrics(self):
        traits = Traits(self.fingerprint, chunk_tokens=self.chunk_tokens)
        traits = json.dumps(msgspec.json.encode(traits).decode())
        loaded = sum(count for (_, outcome), count in self._loads.items() if outcome == "ok")
        lines = [
            "num_requests_running 0",
            "baton_slots 8",
            f"baton_live_leases {self.live_leases}",
            f"baton_traits{{traits={traits}}} 1",
            f"baton_transfer_seconds_count {loaded}",
            f"baton_transfer_seconds_sum {loaded * 0.002}",
            f"baton_received_bytes_total {loaded * 5e6}",
        ]
        for (peer, outcome), count in self._loads.items():
            lines.append(f'baton_peer_loads_total{{peer="{peer}",outcome="{outcome}"}} {count}')
        return "".join(f"vllm:{line}\n" for line in lines)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "null")
        status, page = self.server.pretender.answer(self.path, self.headers, body)
        data = (page if isinstance(page, str) else json.dumps(page)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        with contextlib.suppress(ConnectionError):  # the caller has given up
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass
