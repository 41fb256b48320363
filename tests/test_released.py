"""Programs written against the first release keep working."""

import functools
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from baton_connector.compat.finder import keep_importable

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()
RELEASED = {name: rest for name, *rest in (x.split() for x in LINES if not x.startswith("#"))}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names_and_arguments(path):
    module = importlib.import_module(path)
    for entry in RELEASED[path]:
        name, has_arguments, arguments = entry.rstrip(")").partition("(")
        value = functools.reduce(getattr, name.split("."), module)
        if has_arguments:
            check_arguments(value, arguments.split(",") if arguments else [])


def check_arguments(function, released):
    signature = inspect.signature(function)
    now = [p for p in signature.parameters.values() if p.name != "self"]
    signature = signature.replace(parameters=now)
    in_order = [a.rstrip("=") for a in released[: [*released, "*"].index("*")]]
    assert [p.name for p in now[: len(in_order)]] == in_order, function
    signature.bind(**{a.rstrip("="): None for a in released if a != "*"})
    signature.bind(**{a: None for a in released if a != "*" and not a.endswith("=")})


@pytest.fixture
def package(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "kept": "STAYED = 1",
        "new": "LEFT = 2\nif __name__ == '__main__': print('ran')",
        "other": "LEFT = 3\nELSEWHERE = 4",
    }
    (tmp_path / "shop/old/__pycache__").mkdir(parents=True)  # as git leaves a folder that moved
    for name, text in files.items():
        (tmp_path / f"shop/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    table = {"kept": ("new",), "old": (), "old.moved": ("new",), "old.split": ("new", "other")}
    keep_importable("shop", table)
    yield table
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_a_module_that_moved_is_the_same_module(package):
    from shop import new
    from shop.old import moved

    assert moved is new
    assert new.__spec__.name == "shop.new"


def test_names_are_found_in_the_first_home_that_has_them(package):
    found = {}
    exec("from shop.old.split import *", found)
    assert (found["LEFT"], found["ELSEWHERE"]) == (2, 4)
    with pytest.raises(ImportError, match="NEVER"):
        exec("from shop.old.split import NEVER")


def test_a_name_that_left_a_module_is_imported_only_when_used(package):
    from shop import kept

    assert kept.STAYED == 1
    assert "shop.new" not in sys.modules
    assert kept.LEFT == 2


def test_a_module_that_moved_still_runs_as_a_program(package, tmp_path):
    (tmp_path / "shop/__init__.py").write_text(
        f"from baton_connector.compat.finder import *\nkeep_importable('shop', {package})"
    )
    command = [sys.executable, "-m", "shop.old.moved"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "ran\n"
