"""Plays a kubelet, for the pods of a release on a real API server."""

import contextlib
import shutil
import time

import httpx

from tests.support.deployed.chart import as_started
from tests.support.deployed.containers import Container, Mount, Spec

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class Pod(Container):
    def __init__(self, release, component, network, folder, files=()):
        """`files` are those of its projected volumes."""
        self._release, self._component, self.path = release, component, None
        pod, address = release.objects.pod(component), network.join()
        self._pod, (self.spec,) = pod["spec"], pod["spec"]["containers"]
        self.volumes = root = folder / address
        arguments, variables = as_started(pod, root, address, files, is_contained=True)
        mounts, shm_bytes = [], 64 << 20
        volumes = {volume["name"]: volume for volume in self._pod.get("volumes", ())}
        for mount in self.spec.get("volumeMounts", ()):
            volume, target = volumes[mount["name"]], mount["mountPath"]
            if target == "/dev/shm":
                shm_bytes = int(volume["emptyDir"]["sizeLimit"].removesuffix("Gi")) << 30
                continue
            source = root / volume.get("hostPath", {}).get("path", target.lstrip("/"))
            mounts.append(Mount(source, target, mount.get("readOnly", False)))
        if self._pod.get("automountServiceAccountToken", True):
            mounts.append(Mount(self._write_account(root / "account"), _ACCOUNT, True))
            network.lend_port(address, port := release.server.port)
            variables |= {
                "KUBERNETES_SERVICE_HOST": "127.0.0.1",
                "KUBERNETES_SERVICE_PORT": str(port),
            }
        rules = self._pod.get("securityContext", {}) | self.spec.get("securityContext", {})
        spec = Spec(
            self.spec["image"],
            arguments,
            variables,
            mounts,
            self.spec.get("command"),
            "{runAsUser}:{runAsGroup}".format(**rules) if "runAsUser" in rules else None,
            is_read_only=rules.get("readOnlyRootFilesystem", False),
            has_capabilities="ALL" not in rules.get("capabilities", {}).get("drop", ()),
            shm_bytes=shm_bytes,
        )
        super().__init__(spec, network, address, root / "log")

    def _write_account(self, folder):
        folder.mkdir(parents=True)
        (folder / "token").write_text(self._release.proxy_token())
        (folder / "namespace").write_text(self._release.namespace)
        shutil.copy(self._release.server.authority, folder / "ca.crt")
        return folder

    def url(self, port_name):
        (port,) = (each for each in self.spec["ports"] if each["name"] == port_name)
        return f"http://{self.address}:{port['containerPort']}"

    def passes(self, probe_name):
        match self.spec[probe_name]:
            case {"exec": {"command": command}}:
                return self.exec(*command).returncode == 0
            case {"httpGet": {"path": path, "port": port}}:
                with contextlib.suppress(httpx.TransportError):
                    return self.http.get(self.url(port) + path).is_success
        return False

    def report_ready(self):
        self.wait_until(lambda: self.passes("startupProbe") and self.passes("readinessProbe"))
        self.path = self._release.add_pod(self._component, self.address)

    def delete(self):
        """The exit status."""
        ends_at = time.monotonic() + self._pod["terminationGracePeriodSeconds"]
        if self.path:
            self._release.server.call("DELETE", self.path)
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            assert self.exec(*hook["exec"]["command"]).returncode == 0
        return self.stop(ends_at - time.monotonic())
