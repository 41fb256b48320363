"""Writes the overlays' manifests from the Helm chart. Run it after changing the chart.

What both overlays share goes to `base`. The `kustomization.yaml` files are written by hand.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

_HERE = Path(__file__).resolve().parent
_CHART = _HERE.parent / "helm" / "baton"
_VALUES = {"cpu": [], "rbln": [f"--values={_CHART / 'values-rbln.yaml'}"]}
_HELM_LABELS = ("app.kubernetes.io/managed-by", "helm.sh/chart")
_HEADER = "# Generated from deploy/helm/baton by deploy/kubernetes/generate.py. Do not edit.\n"


def generate(helm: str, folder: Path) -> None:
    overlays = {name: _render(helm, flags) for name, flags in _VALUES.items()}
    shared = [each for each in overlays["cpu"] if all(each in all_ for all_ in overlays.values())]
    _write(folder / "base", shared)
    for name, objects in overlays.items():
        _write(folder / "overlays" / name, [each for each in objects if each not in shared])


def _render(helm: str, flags: list[str]) -> list[dict[str, Any]]:
    command = [helm, "template", "baton", str(_CHART), *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        sys.exit("helm could not render the chart; see above.")
    objects = [each for each in yaml.safe_load_all(result.stdout) if each]
    for each in objects:
        del each["metadata"]["namespace"]  # kustomize sets it
        for label in _HELM_LABELS:
            del each["metadata"]["labels"][label]
    return sorted(objects, key=lambda each: (each["kind"], each["metadata"]["name"]))


def _write(folder: Path, objects: list[dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = _HEADER + yaml.safe_dump_all(objects, sort_keys=False)
    (folder / "generated.yaml").write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--helm", default="helm", help="the program, if it is not on the PATH")
    parser.add_argument("--output", type=Path, default=_HERE, help="the folder to write to")
    given = parser.parse_args()
    if not (helm := shutil.which(given.helm)):
        parser.error(f"{given.helm} is not installed; name it with --helm")
    generate(helm, given.output)


if __name__ == "__main__":
    main()
