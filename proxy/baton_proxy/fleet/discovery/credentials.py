"""Finds the Kubernetes cluster to query, and the credentials for it."""

import os
import re
from pathlib import Path

from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.incluster_config import InClusterConfigLoader

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Credentials:
    """The credentials from `KUBECONFIG`, else the pod's service account, else `~/.kube/config`."""

    def __init__(self) -> None:
        """Find the credentials and their namespace, or raise `ValueError`."""
        self._kubeconfig = os.environ.get("KUBECONFIG", "").strip()
        if not self._kubeconfig and not os.environ.get("KUBERNETES_SERVICE_HOST"):
            self._kubeconfig = "~/.kube/config"
        self.namespace = self._contexts_namespace() if self._kubeconfig else _pods_namespace()

    async def load(self) -> Configuration:
        """Load the credentials afresh, since tokens rotate and those of a plug-in expire."""
        loaded = Configuration()
        if self._kubeconfig:
            await config.load_kube_config(
                self._kubeconfig, client_configuration=loaded, persist_config=False
            )
        else:
            token, authority = str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")
            InClusterConfigLoader(token, authority, try_refresh_token=False).load_and_set(loaded)
        # The library would put a token file's last newline into the header.
        loaded.api_key = {name: key.strip() for name, key in loaded.api_key.items()}
        # It cannot read the address ranges that clusters put in NO_PROXY. `proxy-url` still holds.
        loaded.trust_env = False
        # From Python 3.13 on, it would refuse the authorities of older clusters; kubectl does not.
        loaded.disable_strict_ssl_verification = True
        return loaded

    def _contexts_namespace(self) -> str:
        paths = self._kubeconfig.split(os.pathsep)
        if not any(Path(path).expanduser().is_file() for path in paths):
            raise ValueError(
                f"--service-discovery finds no kubeconfig at {self._kubeconfig}; set KUBECONFIG to "
                "one, or unset it and run the proxy in a pod"
            )
        try:
            _, current = config.list_kube_config_contexts(self._kubeconfig)
            assert current is not None
            return str(current["context"].get("namespace") or "default")
        except Exception as error:  # the library checks little, so a bad file can raise anything
            raise ValueError(
                f"cannot use the kubeconfig {self._kubeconfig}: {explain(error)}"
            ) from None


def explain(error: Exception) -> str:
    """Put an error on one line, without any kubeconfig entry it quotes: that may hold a token."""
    return re.sub(r"\{.*\}", "{...}", " ".join(str(error).split())) or type(error).__name__


def _pods_namespace() -> str:
    try:
        return (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError as error:
        raise ValueError(
            f"--service-discovery cannot read {error.filename}: {error.strerror}; give the pod a "
            "service account, with automountServiceAccountToken"
        ) from None
