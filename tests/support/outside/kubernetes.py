"""A real Kubernetes API server on loopback. The tests play the kubelet."""

import asyncio
import contextlib
import json
import ssl
import subprocess
import uuid
from types import SimpleNamespace

import httpx
import trustme

from tests.support.deployed.chart import CHART, Objects, tool
from tests.support.outside.programs import program
from tests.support.waiting import free_port, until

_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class ApiServer(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.authority = folder / "ca.crt"
        ca = trustme.CA()
        ca.cert_pem.write_to_path(self.authority)
        certificate = ca.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        certificate.private_key_pem.write_to_path(folder / "accounts.pem")
        (folder / "tokens.csv").write_text("root,root,root,system:masters\n")
        self.http = self.enter_context(
            httpx.Client(
                base_url=f"https://127.0.0.1:{self.port}",
                headers={"authorization": "Bearer root"},
                verify=ssl.create_default_context(cafile=self.authority),
                trust_env=False,
                timeout=30,
            )
        )
        self._etcd_url = f"http://127.0.0.1:{free_port()}"

    def start(self):
        peer_url = f"http://127.0.0.1:{free_port()}"
        self._run(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )
        for _ in range(3):  # so that the API server's memory begins well after version 1
            until(self._write_to_etcd)
        self.revive()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def revive(self):
        self._process = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self.folder}/server.pem",
            f"--tls-private-key-file={self.folder}/server.pem",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",
            f"--service-account-key-file={self.folder}/accounts.pem",
            f"--service-account-signing-key-file={self.folder}/accounts.pem",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        until(self._is_ready, limit_secs=120)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.http.request(method, path, json=body, headers={"content-type": kind})
        assert response.is_success, response.text
        return response.json()

    def kubeconfig(self, port, user, namespace):
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(self.authority),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        return json.dumps(
            {
                "current-context": "test",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": user}],
                "contexts": [{"name": "test", "context": context}],
            }
        )

    def _write_to_etcd(self):
        with contextlib.suppress(httpx.TransportError):
            url = f"{self._etcd_url}/v3/kv/put"
            return httpx.post(url, json={"key": "eA=="}, trust_env=False).is_success

    def _is_ready(self):
        assert self._process.poll() is None, (self.folder / "kube-apiserver.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def _run(self, name, *flags):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen([program(name), *flags], stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        return process


class Namespace:
    """With a service account whose Role holds no more than the manual says."""

    def __init__(self, server):
        self.server, self.name = server, f"test-{uuid.uuid4().hex[:8]}"
        self._call, self._path = server.call, f"/api/v1/namespaces/{self.name}"
        self._rbac = f"{_RBAC}/namespaces/{self.name}"
        named = {"metadata": {"name": "baton"}}
        self._call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self._call("POST", f"{self._path}/serviceaccounts", named)
        self._call("POST", f"{self._rbac}/roles", named)
        self.allow("list", "watch")
        binding = {
            "roleRef": {"kind": "Role", "name": "baton"},
            "subjects": [{"kind": "ServiceAccount", "name": "baton", "namespace": self.name}],
        }
        self._call("POST", f"{self._rbac}/rolebindings", named | binding)

    def allow(self, *verbs):
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}]
        self._call("PATCH", f"{self._rbac}/roles/baton", {"rules": rules})

    def token(self):
        return self._call("POST", f"{self._path}/serviceaccounts/baton/token", {})["status"][
            "token"
        ]

    def revoke_tokens(self):
        self._call("DELETE", f"{self._path}/serviceaccounts/baton")
        self._call("POST", f"{self._path}/serviceaccounts", {"metadata": {"name": "baton"}})

    def kubeconfig(self, port, user=None, namespace=None):
        return self.server.kubeconfig(port, user or {"token": self.token()}, namespace or self.name)

    def add_pod(self, name, address, role, is_ready=True, app="llm", ports=()):
        metadata = {"name": name, "labels": {"app": app, "role": role}}
        # A pod that is on no node would vanish at once, and never be seen terminating.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        for number, numbers in enumerate(ports):  # of each further container
            listed = [{"containerPort": each} for each in numbers]
            spec["containers"].append({"name": f"c{number}", "image": "engine", "ports": listed})
        self._call("POST", f"{self._path}/pods", {"metadata": metadata, "spec": spec})
        self.set_ready(name, is_ready, podIP=address)

    def set_ready(self, name, is_ready, **more):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        self._call("PATCH", f"{self._path}/pods/{name}/status", {"status": status | more})

    def edit(self, name, **metadata):
        return self._call("PATCH", f"{self._path}/pods/{name}", {"metadata": metadata})

    def delete(self, name, grace_secs):
        self._call("DELETE", f"{self._path}/pods/{name}?gracePeriodSeconds={grace_secs}")


class Release:
    """The chart, installed by Helm in a namespace of its own."""

    def __init__(self, server, name="baton"):
        self.server, self.name, self.namespace = server, name, f"test-{uuid.uuid4().hex[:8]}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        server.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self._admin = self._kubeconfig("admin", "root")

    def tool(self, name, *arguments, given=""):
        return tool(name, *arguments, given=given, KUBECONFIG=str(self._admin))

    def install(self, values):
        """Or upgrade. Returns the notes."""
        command = ["upgrade", "--install", self.name, CHART, "--values", "-"]
        result = self.tool("helm", *command, given=json.dumps(values))
        assert (result.returncode, result.stderr) == (0, "")
        self.objects = Objects(self.tool("helm", "get", "manifest", self.name))
        return result.stdout

    def proxy_kubeconfig(self):
        return self._kubeconfig("proxy", self.proxy_token())

    def proxy_token(self):
        """With the rights of the proxy's pods."""
        account = self.objects.pod("proxy")["spec"]["serviceAccountName"]
        answer = self.server.call("POST", f"{self.path}/serviceaccounts/{account}/token", {})
        return answer["status"]["token"]

    def controllers(self):
        """Those that turn Deployments into pods, until `close`."""
        flags = [f"--kubeconfig={self._admin}", "--controllers=deployment,replicaset"]
        flags += ["--leader-elect=false", "--secure-port=0"]
        process = self.server._run("kube-controller-manager", *flags)
        return SimpleNamespace(close=process.kill)

    def add_pod(self, component, address):
        """As a Deployment and a kubelet would. Returns its path."""
        pod = self.objects.pod(component)
        metadata = pod["metadata"] | {"generateName": f"{component}-"}
        body = {"metadata": metadata, "spec": pod["spec"] | {"nodeName": "node"}}
        name = self.server.call("POST", f"{self.path}/pods", body)["metadata"]["name"]
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "conditions": ready, "podIP": address}
        self.server.call("PATCH", f"{self.path}/pods/{name}/status", {"status": status})
        return f"{self.path}/pods/{name}"

    def _kubeconfig(self, name, token):
        path = self.server.folder / f"{self.namespace}-{name}.json"
        path.touch(0o600)
        path.write_text(self.server.kubeconfig(self.server.port, {"token": token}, self.namespace))
        return path


class Link:
    """The network between a proxy and the API server."""

    def __init__(self, server):
        self._server_port = server.port
        self._live, self._writers = set(), set()
        self.is_up, self.connections = True, 0

    async def start(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    def drop(self):
        """Resets each connection, and new ones until `is_up` is set again."""
        self.is_up = False
        for writer in self._writers:
            writer.transport.abort()

    def go_silent(self):
        """The connections that are open carry nothing more, not even their end."""
        self._live.clear()

    def close(self):
        self._listener.close()
        self.drop()

    async def _serve(self, from_proxy, to_proxy):
        self.connections += 1
        with contextlib.closing(to_proxy), contextlib.suppress(OSError, asyncio.CancelledError):
            if self.is_up:
                self._writers.add(to_proxy)
                from_server, to_server = await asyncio.open_connection(
                    "127.0.0.1", self._server_port
                )
                self._writers.add(to_server)
                self._live |= {to_proxy, to_server}
                await asyncio.gather(
                    self._pump(from_proxy, to_server), self._pump(from_server, to_proxy)
                )

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer in self._live and not writer.is_closing():
                    writer.write(data)
        if writer in self._live:
            writer.close()
