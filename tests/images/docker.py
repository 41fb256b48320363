"""Plays the Docker engine, for a project as `docker-compose config` gives it."""

import contextlib
import shutil
from pathlib import Path

from tests.support.deployed.compose import seconds
from tests.support.deployed.containers import Container, Mount, Spec

# Any other key of a service would go untested. All networks are one here, and no port is published.
_FOLLOWED = {
    *("image", "entrypoint", "command", "environment", "volumes", "configs", "user", "init"),
    *("read_only", "cap_drop", "shm_size", "stop_signal", "stop_grace_period", "healthcheck"),
}
_IGNORED = {
    *("build", "pull_policy", "depends_on", "profiles", "restart", "logging", "security_opt"),
    *("networks", "ports"),
}


class Stack(contextlib.ExitStack):
    def __init__(self, project, network, folder, **more_variables):
        super().__init__()
        self.project, self.network, self.folder = project, network, folder
        self._variables = more_variables

    def start(self, name):
        service = self.project["services"][name]
        assert service.keys() <= _FOLLOWED | _IGNORED
        spec = Spec(
            service["image"],
            service["command"],
            service.get("environment", {}) | self._variables,
            [
                *map(self._volume, service.get("volumes", ())),
                *map(self._config, service.get("configs", ())),
            ],
            service["entrypoint"],
            service.get("user"),
            service.get("init", False),
            service.get("read_only", False),
            "ALL" not in service.get("cap_drop", ()),
            int(service.get("shm_size", 64 << 20)),
            service.get("stop_signal"),
        )
        address = self.network.join(name)
        started = Service(spec, self.network, address, self.folder / f"{name}-{address}.log")
        started.settings = service
        return self.enter_context(contextlib.closing(started))

    def _volume(self, volume):
        source = Path(volume["source"])
        if volume["type"] == "volume":
            (source := self.folder / "volumes" / source).mkdir(parents=True, exist_ok=True)
            if volume["target"] == "/prometheus":  # a new volume takes the image's owner
                shutil.chown(source, 65534)
        return Mount(source, volume["target"], volume.get("read_only", False))

    def _config(self, config):
        (file := self.folder / config["source"]).write_text(
            self.project["configs"][config["source"]]["content"]
        )
        return Mount(file, config["target"], True)


class Service(Container):
    def is_healthy(self):
        kind, *words = self.settings["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(*words).returncode == 0

    def wait_until_healthy(self):
        return self.wait_until(self.is_healthy)

    def stop(self):
        return super().stop(seconds(self.settings.get("stop_grace_period", "10s")))
