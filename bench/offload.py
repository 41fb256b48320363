"""Time to first token through `baton up`: cold, with KV from host memory, and with KV from disk.

Each round takes a new prompt through all three, and each ratio is to the same round's cold time.
Both engines' own caches are emptied before every request, so the whole prompt's KV always crosses.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from tests.offload.cluster import Running, baton_up, loaded_by
from tests.offload.server import kv_files
from tests.support.engines import MODEL
from tests.support.waiting import until

CHUNK_TOKENS = 128
TARGET = 1 / 3  # from host memory


def first_token_secs(proxy: Running, prompt: list[int]) -> float:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
    began = time.perf_counter()
    with proxy.http.stream("POST", "/v1/completions", json=body) as response:
        events = response.raise_for_status().iter_lines()
        times = [time.perf_counter() for line in events if '"text"' in line]
    return times[0] - began


def empty(engine: Running, and_host_memory: bool = False) -> None:
    until(lambda: engine.metrics()("vllm:kv_cache_usage_perc") == 0)
    engine.http.post("/reset_prefix_cache", params={"reset_external": and_host_memory})


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(
    folder: Path, proxy: Running, engines: dict[str, Running], prompt: list[int]
) -> dict[str, float]:
    prefill, chunks = engines["prefill-0"], len(prompt) // CHUNK_TOKENS
    stored = min(chunks * CHUNK_TOKENS, len(prompt) - 1)
    (log,) = folder.glob("baton-*/lmcache.log")
    num_files, secs = len(kv_files(folder / "kv")), {}
    sources = {"cold": (0, 0), "host memory": (chunks, 0), "disk": (0, chunks)}
    for source, expected in sources.items():
        if source != "cold":
            until(lambda: len(kv_files(folder / "kv")) == num_files + chunks)
            drop_from_page_cache(kv_files(folder / "kv"))
        empty(engines["decode-0"])
        empty(prefill, and_host_memory=source == "disk")

        def ask(source: str = source) -> None:
            secs[source] = first_token_secs(proxy, prompt)

        assert loaded_by(prefill, ask) == (0 if source == "cold" else stored)
        if source != "cold":  # the server says where it found the chunks
            found = re.findall(r"\((\d+) L1, (\d+) L2\)", log.read_text())[-1]
            assert tuple(map(int, found)) == expected, (source, found)
    return secs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 3000])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ("--offload-dir", "kv", "--min-prefill-tokens", "0")
        variables = {"VLLM_SERVER_DEV_MODE": "1", "LMCACHE_LOG_LEVEL": "INFO"}
        with baton_up(folder, options.model, *flags, **variables) as (_, proxy, engines):
            for length in options.tokens:
                prompts = [
                    engines["decode-0"].tokens(f"{length} {n}", length)
                    for n in range(options.rounds)
                ]
                rounds = [one_round(folder, proxy, engines, prompt) for prompt in prompts]
                print(f"{length:,} tokens, medians of {options.rounds} rounds")
                for source in rounds[0]:
                    ratios = sorted(secs[source] / secs["cold"] for secs in rounds)
                    ratio = statistics.median(ratios)
                    line = f"  {source:<12} {statistics.median(s[source] for s in rounds):6.2f} s"
                    if source != "cold":
                        line += f"   {ratio:.2f} of cold ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                    if source == "host memory":
                        line += f"; the target of {TARGET:.2f} is "
                        line += "met" if ratio <= TARGET else "missed"
                    print(line, flush=True)


if __name__ == "__main__":
    main()
