"""Which `make` target runs a test, judged by what its file imports. `make quick` is the default."""

import ast
import fnmatch
import functools
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Directly, or through other modules of the tests.
_BY_IMPORT = {
    "tests.offload.server": "slow",
    "tests.support.outside.peers": "slow",
    "tests.support.outside.programs": "programs",
    "tests.support.releases": "slow",
}
# Each keeps a core busy for several seconds.
_SLOW_NAMES = (
    "test_a_client_whose_requests_fail_everywhere_turns_no_engine_away",
    "test_a_fixed_number_of_clients_is_never_refused",
    "test_a_proxy_whose_output_nobody_reads_serves_on_and_stops",
    "test_bad_input_gets_an_error_that_names_it",
    "test_clients_that_leave_at_random_moments_leave_no_lease",
    "test_each_rank_gets_its_heads_and_nothing_else_changes",
    "test_engines_that_refuse_everything_*",
    "test_in_lasting_overload_*",
    "test_just_the_prompts_values_cross_between_any_two_layouts",
    "test_no_request_fails_at_200_a_second",
    "test_no_value_in_any_field_raises_anything_but_a_refusal",
    "test_one_tokens_embedding_in_a_large_folder_changes_its_digest",
    "test_random_traffic_*",
    "test_the_largest_real_requests_reach_the_engine_as_they_are",
    "test_up_starts_engines_that_share_a_gpu_in_turn",
    "test_where_vllm_finds_cuda_an_engine_keeps_vllms_defaults",
)
_VLLM = ("baton_connector.vllm_adapter", "lmcache", "torch", "transformers", "vllm.")


def imports_vllm(path):
    """Or torch. That takes ten seconds, in each process that collects the file."""
    return any(name.startswith(_VLLM) for name in _imports(path))


def marks_of(item):
    marks = {mark for module, mark in _BY_IMPORT.items() if module in _imports(item.path)}
    if imports_vllm(item.path):
        marks.add("vllm")
    if "python_3_10" in item.fixturenames:
        marks.add("programs")
    if (
        item.get_closest_marker("engines")
        or "wheel" in item.fixturenames
        or any(fnmatch.fnmatch(item.originalname, pattern) for pattern in _SLOW_NAMES)
    ):
        marks.add("slow")
    return marks


def uses_shared_cluster(item):
    return item.path.parent.name == "cluster" and "cluster" in item.fixturenames


def group_of(item):
    """The tests of one group run in one process, one after another. None may run anywhere."""
    modules = _imports(item.path)
    # The shared cluster takes 12 GiB. Only a few engines on tiny models fit beside it.
    is_small = item.path.parent.name == "models" and not item.get_closest_marker("full")
    if uses_shared_cluster(item) or (item.get_closest_marker("engines") and not is_small):
        return "engines"
    if "tests.support.vendor" in modules:
        return "vendor"  # whose releases are installed on first use
    if item.get_closest_marker("slow") or item.get_closest_marker("programs"):
        return f"{item.path.parent.name}.{item.path.stem}"  # they share servers
    return None


@functools.cache
def _imports(path):
    folders = [folder for folder in path.parents if ROOT / "tests" in folder.parents]
    found, files = set(), [path, *(file for f in folders for file in f.glob("conftest.py"))]
    while files:
        for name in _named_in(files.pop()) - found:
            found.add(name)
            if (file := ROOT / f"{name.replace('.', '/')}.py").is_file():
                files.append(file)
    return found


@functools.cache
def _named_in(path):
    names = set()
    for node in _statements(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.update([node.module], (f"{node.module}.{alias.name}" for alias in node.names))
    return names


def _statements(node):
    """`ast.walk` would also visit every expression, which takes a second for all the tests."""
    yield node
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield from _statements(child)
