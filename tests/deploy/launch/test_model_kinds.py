"""Models that vLLM itself must describe: those without KV, and those with another context."""

import contextlib
import json
import re

import pytest

from baton_deploy.launch import machine
from tests.support.deployed.checking import problems, report, statuses
from tests.support.deployed.launching import launch
from tests.support.deployed.up import Up
from tests.support.engines import BATON, baton_engine, started

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
LLAMA |= {"max_position_embeddings": 2048}
BERT = {"architectures": ["BertForSequenceClassification"], "model_type": "bert"}
WHISPER = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}


@pytest.fixture
def start(tmp_path):
    def start(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return launch("--model", tmp_path, "--", *flags)

    return start


def test_vllm_is_asked_only_in_doubt(start, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "ask_vllm", lambda *_: {"context": 7, "no_kv": "a pooling model"})

    def is_asked(config, *flags):
        started = start(config, *flags)
        assert ("--kv-transfer-config" in started.command) != ("runs unsplit" in started.output)
        return started.value("--max-model-len") == "7"

    assert not is_asked(LLAMA)
    assert is_asked(BERT) and is_asked(LLAMA | {"model_max_length": 512})
    assert is_asked(LLAMA, "--convert=embed") and is_asked(LLAMA, "--hf_overrides.x", "1")
    (tmp_path / "modules.json").touch()
    assert is_asked(LLAMA)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "context", "kind"),
    [
        (BERT, [], "512", "a pooling model"),
        (WHISPER, [], "448", "an encoder-decoder model"),
        (LLAMA, ["--runner", "pooling"], "2048", "a pooling model"),
        (LLAMA | {"seq_length": 700}, [], "700", None),
        (LLAMA, ["--hf-overrides", '{"max_position_embeddings": 900}'], "900", None),
    ],
)
def test_what_vllm_says_decides_the_context_and_the_connector(start, config, flags, context, kind):
    started = start(config, *flags)
    assert started.value("--max-model-len") == context
    assert ("--kv-transfer-config" in started.command) == (kind is None)
    assert (f"{kind} has no KV to move" in started.output) == (kind is not None)


@pytest.mark.engines
@pytest.mark.full
def test_an_embedding_model_is_served_by_up_and_passes_the_check(tmp_path):
    with contextlib.ExitStack() as stack:
        up = Up(BATON, tmp_path, "--model", EMBEDDER, "--engine-count", "1")
        stack.enter_context(contextlib.closing(up))
        up.wait_for("Serving on")
        assert re.search(r"curl \S+/v1/embeddings", up.output)
        alone = started(stack, baton_engine(tmp_path / "log", "decode", model=EMBEDDER))
        body = {"model": EMBEDDER, "input": ["a baton", "a relay race"]}
        ours, theirs = (each.http.post("/v1/embeddings", json=body).json() for each in (up, alone))
        for one, other in zip(ours["data"], theirs["data"], strict=True):
            assert len(one["embedding"]) == 384
            assert one["embedding"] == pytest.approx(other["embedding"], abs=1e-5)
        found = report(str(up.http.base_url))
        assert not problems(found)
        assert list(statuses(found["proxy"])) == ["reach", "pools", "split"]
        assert list(statuses(found["engines"][0])) == ["reach", "connector"]
