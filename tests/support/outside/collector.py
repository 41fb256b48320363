"""An OpenTelemetry collector on loopback, over both of OTLP's protocols."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.spans, self.services = [], set()
        collector = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    collector.Export(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        web = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(web.shutdown)
        self.http_address = f"127.0.0.1:{web.server_port}"
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        self.grpc_address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.callback(server.stop, None)

    def Export(self, request, context=None):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def named(self, name):
        return [span for span in self.spans if span.name == name]


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}
