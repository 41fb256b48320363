"""Real engines and real LMCache, started as users start them. Every answer is a plain engine's."""

import base64
import contextlib
import io
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from tests.offload.cluster import baton_up, loaded_by
from tests.offload.server import CacheServer, kv_files, lmcache_under
from tests.support.cluster import Answer, Cluster, assert_same, complete
from tests.support.engines import BATON, Server, plain_engine, started
from tests.support.real.models import CONTEXT, png, save_adapter, save_model, save_vision_model
from tests.support.real.pools import Pair, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

STORED = 896  # of 1,000 tokens, in whole chunks
TIGHT = ("--num-gpu-blocks-override", "12")  # room for one such prompt


def evict(engine):
    for _ in range(2):
        complete(engine, [random.randrange(9999) for _ in range(1000)], max_tokens=1)


def split(pair, prompt):
    """Check the answer, and that all of the KV crossed. Return how much LMCache gave prefill."""

    def run():
        work = pair.split(prompt)
        assert (work.loaded, work.recomputes()) == (len(prompt), 0)

    evict(pair.decode)
    return loaded_by(pair.prefill, run)


@pytest.fixture(scope="module")
def model(folder):
    return save_model(folder / "model", "full")


@pytest.fixture(scope="module")
def features(folder):
    adapters = [f"{name}={save_adapter(folder / name, seed)}" for seed, name in enumerate("ab")]
    return "--enable-prompt-embeds", "--enable-lora", "--lora-modules", *adapters


@pytest.fixture(scope="module")
def plain(folder, model, features):
    with contextlib.closing(plain_engine(folder / "plain.log", model, CONTEXT, features)) as engine:
        yield engine


class TestTwoPrefillEngines:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, model, features, plain):
        folder = tmp_path_factory.mktemp("up")
        flags = ("--prefill-count", "2", "--", *TIGHT, *features)
        with baton_up(folder, model, *flags, BATON_OFFLOAD_GB="0.5") as (up, _, engines):
            ready(plain)
            yield up, *(Pair(plain, engines[f"prefill-{n}"], engines["decode-0"]) for n in (0, 1))

    def test_an_evicted_prompt_comes_back_from_host_memory(self, cluster):
        _, pair, _ = cluster
        for length, stored in ((1000, STORED), (512, 511)):
            prompt = pair.fresh(length)
            assert split(pair, prompt) == 0
            evict(pair.prefill)
            assert split(pair, prompt) == stored

    def test_the_second_reuses_what_the_first_stored(self, cluster):
        _, first, second = cluster
        prompt = first.fresh(1000)
        assert [split(first, prompt), split(second, prompt)] == [0, STORED]
        assert split(second, [*first.fresh(300), *prompt[300:]]) == 0

    def test_only_the_same_salt_and_adapter_share_and_no_embeddings_do(self, cluster):
        _, first, second = cluster
        prompt = first.fresh(300)

        def loaded(pair, prompt=prompt, **options):
            def run():
                answer = complete(pair.prefill, prompt, **options)
                assert_same(answer, complete(pair.plain, prompt, **options))

            return loaded_by(pair.prefill, run)

        def embeds(seed):
            data = io.BytesIO()
            torch.save(torch.randn(300, 64, generator=torch.Generator().manual_seed(seed)), data)
            return base64.b64encode(data.getvalue()).decode()

        kinds = [{}, {"model": "a"}, {"model": "b"}, {"cache_salt": "salt"}]
        assert [loaded(first, **kind) for kind in kinds] == [0] * 4
        assert [loaded(second, **kind) for kind in kinds] == [256] * 4
        assert [loaded(first, None, prompt_embeds=embeds(seed)) for seed in (1, 2)] == [0] * 2
        assert loaded(second, echo=False, prompt_logprobs=1) == 0

    def test_clients_that_leave_around_a_load_stop_no_engine(self, cluster):
        _, pair, _ = cluster
        prompts = [pair.fresh(1000) for _ in range(4)]

        def leave(number):
            body = {"prompt": prompts[number % 4], "max_tokens": 20, "ignore_eos": True}
            with contextlib.suppress(httpx.TimeoutException):
                patience = httpx.Timeout(30, read=random.Random(number).uniform(0.002, 0.08))
                pair.prefill.http.post("/v1/completions", json=body, timeout=patience)

        for prompt in prompts:
            complete(pair.prefill, prompt)
        with pair.watch(), ThreadPoolExecutor(3) as pool:
            list(pool.map(leave, range(200)))
        evict(pair.prefill)
        assert split(pair, prompts[0]) == STORED

    def test_a_killed_server_costs_a_recompute_and_is_started_again(self, cluster):
        up, pair, _ = cluster
        prompt = pair.fresh(1000)
        split(pair, prompt)
        evict(pair.prefill)
        lmcache_under(up.process.pid).kill()
        assert split(pair, prompt) == 0
        until(lambda: evict(pair.prefill) or split(pair, prompt) == STORED, limit_secs=300)


def prefill_engine(log, model, *flags):
    command = [*BATON, "engine", "--role", "prefill", "--model", model, *map(str, flags)]
    return contextlib.closing(Server(command, log, model=model))


def test_a_folder_outlives_the_cluster_but_not_damage_or_new_weights(tmp_path, model, plain):
    def ask(front, engines, prompt):
        cluster = Cluster(plain, engines["prefill-0"], engines["decode-0"], front)
        with cluster.watch() as work:
            loaded = loaded_by(cluster.prefill, lambda: compare(front, plain, prompt))
        assert (work.loaded, work.recomputes()) == (1000, 0)
        return loaded

    def compare(server, reference, prompt):
        assert_same(complete(server, prompt), complete(reference, prompt))

    folder, model = tmp_path / "kv cache", str(shutil.copytree(model, tmp_path / "model"))
    with baton_up(tmp_path, model, "--offload-dir", "kv cache/") as (_, *cluster):
        ready(plain)
        spoilt, kept = plain.tokens("spoilt", 1000), plain.tokens("kept", 1000)
        assert ask(*cluster, spoilt) == 0
        files = until(lambda: len(found := kv_files(folder)) == 7 and found)
        assert ask(*cluster, kept) == 0
        until(lambda: len(kv_files(folder)) == 14)
    for file in files:
        with file.open("r+b") as stream:
            stream.write(bytes(4096))
    with baton_up(tmp_path, model, "--offload-dir", str(folder)) as (_, *cluster):
        assert [ask(*cluster, kept), ask(*cluster, spoilt)] == [STORED, 0]
        until(lambda: len(kv_files(folder)) == 14)

    save_model(model, "full", seed=1)
    with (
        prefill_engine(tmp_path / "new.log", model, "--offload-dir", folder, "--") as new,
        contextlib.closing(plain_engine(tmp_path / "plain.log", model, CONTEXT)) as new_plain,
    ):
        ready(new, new_plain)
        assert loaded_by(new, lambda: compare(new, new_plain, kept)) == 0
        until(lambda: len(kv_files(folder)) == 21)
        family = psutil.Process(new.process.pid).children(recursive=True)
        assert lmcache_under(new.process.pid) in family
    until(lambda: all(_has_ended(process) for process in family))


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.full
def test_windows_on_two_ranks_and_images_share_one_running_server(tmp_path, stack):
    def start(name, model, *flags):
        flags = ("--offload-server", server.address, "--", *flags)
        return stack.enter_context(prefill_engine(tmp_path / f"{name}.log", model, *flags))

    def twice(engine, ask):
        """The first answer is computed, so it is a plain engine's."""
        answers, loaded = [], []
        for _ in range(2):
            until(lambda: engine.metrics()("vllm:kv_cache_usage_perc") == 0)
            engine.http.post("/reset_prefix_cache").raise_for_status()
            loaded.append(loaded_by(engine, lambda: answers.append(ask())))
        assert_same(*answers)
        return loaded

    def describe(seed):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(seed)}"}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "a " * 200}]}]
        (choice,) = vision.client.chat.completions.create(
            model=vision.model, messages=messages, max_tokens=6, temperature=0, logprobs=True
        ).choices
        return Answer(choice.message.content, [t.logprob for t in choice.logprobs.content])

    server = started(stack, CacheServer(tmp_path))
    windows, vision = ready(
        start("windows", save_model(tmp_path / "windows", "sliding"), "-tp", 2),
        start("vision", save_vision_model(tmp_path / "vision")),
    )
    for length, stored in ((1000, STORED), (639, 512), (512, 511)):
        prompt = windows.tokens(length, length)
        assert twice(windows, lambda prompt=prompt: complete(windows, prompt)) == [0, stored]
    for seed in (1, 2):
        assert twice(vision, lambda seed=seed: describe(seed)) == [0, 128]
