"""The Compose files as `docker-compose config` reads them, and their services run as processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sysconfig
from pathlib import Path

import psutil
import yaml

from tests.support.deployed.dockerfile import Dockerfile
from tests.support.engines import ROOT
from tests.support.outside.programs import program
from tests.support.waiting import until

FOLDER = ROOT / "deploy/compose"
CPU = (FOLDER / "compose.yaml",)
RBLN = (*CPU, FOLDER / "compose.rbln.yaml")
SECRET = {"BATON_KV_SECRET": "a secret for tests"}


def run_config(files, profiles=(), **variables):
    """With no variables but these: a developer's own `.env` is left out too."""
    command = [program("docker-compose"), "--env-file", os.devnull]
    command += [f"--file={file}" for file in files] + [f"--profile={name}" for name in profiles]
    command += ["config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def config(files=CPU, profiles=(), **variables):
    result = run_config(files, profiles, **SECRET | variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))  # it escapes them, to be read again


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))


def entrypoint(project, name):
    """The service's own, or else that of the Dockerfile that its image is built from."""
    service = project["services"][name]
    if service.get("entrypoint"):
        return service["entrypoint"]
    if service["image"].startswith("prom/prometheus:"):
        return [program("prometheus")]
    peers = (each for each in project["services"].values() if each["image"] == service["image"])
    (build,) = (each["build"] for each in peers if "build" in each)
    return json.loads(Dockerfile(Path(build["context"], build["dockerfile"])).last("ENTRYPOINT"))


class Stack(contextlib.ExitStack):
    """Plays the Docker engine. The tests' own programs stand in for the images' contents, and
    the paths that volumes are mounted at become paths in `folder`."""

    def __init__(self, project, network, folder, **more_variables):
        super().__init__()
        self.project, self.network, self.folder = project, network, folder
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.variables = {"PATH": path, "HOME": str(folder), **more_variables}

    def start(self, name):
        return self.enter_context(contextlib.closing(Container(self, name)))


class Container:
    def __init__(self, stack, name):
        self._network, self._service = stack.network, stack.project["services"][name]
        self.address = self._network.join(name)
        self.http = self._network.client(f"http://{self.address}:8000")
        self.log = stack.folder / f"{name}-{self.address}.log"
        self._root = stack.folder / "volumes"
        self._mount(stack.project)
        given = self._service.get("environment", {})
        variables = {name: self._moved(value) for name, value in given.items()}
        self._variables = self._network.environment(self.address, stack.variables | variables)
        words = [*entrypoint(stack.project, name), *map(self._moved, self._service["command"])]
        shm_bytes = self._service.get("shm_size", 64 << 20)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self._network.command(self.address, words, shm_bytes),
                env=self._variables,
                cwd=stack.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _mount(self, project):
        volumes, configs = self._service.get("volumes", []), self._service.get("configs", [])
        self._targets = [each["target"] for each in (*volumes, *configs)]
        files = {each["target"]: project["configs"][each["source"]]["content"] for each in configs}
        for volume in volumes:
            if volume["type"] == "bind":
                files[volume["target"]] = Path(volume["source"]).read_text()
            else:
                Path(self._moved(volume["target"])).mkdir(parents=True, exist_ok=True)
        for target, text in files.items():
            if target.endswith("/prometheus.yaml"):
                text = json.dumps(self._network.prometheus_config(yaml.safe_load(text)))
            (path := Path(self._moved(target))).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def _moved(self, word):
        flag, equals, path = word.rpartition("=")
        is_mounted = any(Path(path).is_relative_to(target) for target in self._targets)
        return f"{flag}{equals}{self._root}{path}" if is_mounted else word

    def exec(self, *words):
        command = self._network.command(self.address, words)
        return subprocess.run(command, env=self._variables, capture_output=True, text=True)

    def is_healthy(self):
        kind, *words = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(*words).returncode == 0

    def wait_until_healthy(self):
        def is_healthy():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)  # a pause, since each check starts an interpreter
            assert self.process.returncode is None, self.log.read_text()[-6000:]
            return self.is_healthy()

        until(is_healthy, limit_secs=800)
        return self

    def stop(self):
        """The exit status. It fails where Docker would lose patience and kill."""
        self.process.terminate()
        status = self.process.wait(seconds(self._service.get("stop_grace_period", "10s")))
        self._network.leave(self.address)
        return status

    def close(self):
        """Like a container's end, this takes along the children that have sessions of their own."""
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()
