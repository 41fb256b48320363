"""Weights are known by every byte, and large files are read only once."""

import hashlib
import os
import random
import tempfile
import time
from pathlib import Path

import pytest

from baton_connector.layout import digests
from baton_connector.layout.digests import changed_since, digest_weights

WEIGHTS = random.Random(0).randbytes(300_000)
TICK_SECS = 0.05  # file times are coarse


def save_model(folder, weights=WEIGHTS, config=b"{}"):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(weights)
    (folder / "config.json").write_bytes(config)
    return folder


def fresh_digest(path):
    with tempfile.TemporaryDirectory() as no_hashes:
        return digest_weights(path, Path(no_hashes))


def edit(file, place):
    """In place, and with the file's times put back as far as they can be."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(place)
        stream.write(b"edit")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def reads(monkeypatch):
    """Every model counts as large. These are the files that were read."""
    files, pieces = [], digests._pieces
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "_CLOCK_TICK_NS", int(TICK_SECS * 1e9))
    monkeypatch.setattr(digests, "_pieces", lambda file: files.append(file) or pieces(file))
    return files


def test_weights_are_known_by_content_and_not_by_path(tmp_path):
    digest = fresh_digest(save_model(tmp_path / "a"))
    assert fresh_digest(save_model(tmp_path / "b")) == digest
    assert fresh_digest(save_model(tmp_path / "a", WEIGHTS[:-1] + b"x")) != digest
    assert fresh_digest(save_model(tmp_path / "a", config=b'{"rope_theta": 5}')) != digest
    assert fresh_digest(tmp_path) is None


def test_a_small_folder_keeps_the_digest_that_its_offloaded_kv_is_stored_under(tmp_path):
    assert fresh_digest(save_model(tmp_path)) == "d09306781b463ef99a7c1972036b2f5f"


def test_one_tokens_embedding_in_a_large_folder_changes_its_digest(tmp_path):
    file = save_model(tmp_path) / "model.safetensors"
    os.truncate(file, 1_600_000_000)
    before = fresh_digest(tmp_path)
    edit(file, 80_000)  # between two of 16,384 evenly spaced samples of 64 KiB
    assert fresh_digest(tmp_path) != before


@pytest.mark.parametrize("name", ["params.json", "hf_quant_config.json", "modeling_own.py"])
def test_the_files_that_say_how_weights_are_used_count_too(tmp_path, name):
    save_model(tmp_path, config=b'{"auto_map": {}}')
    found = set()
    for text in ("1", "2"):
        (tmp_path / name).write_text(text)
        found.add(fresh_digest(tmp_path))
    assert len(found) == 2


def test_an_unchanged_file_is_read_once_and_an_edited_one_again(tmp_path, reads):
    folder, memory = save_model(tmp_path / "model"), tmp_path / "memory"
    time.sleep(2 * TICK_SECS)
    digest = digest_weights(folder, memory)
    assert (digest_weights(folder, memory), len(reads)) == (digest, 1)
    edit(folder / "model.safetensors", 1000)
    assert digest_weights(folder, memory) == fresh_digest(folder) != digest


def test_a_memory_that_is_damaged_or_cannot_be_written_only_costs_time(tmp_path, reads):
    folder, memory = save_model(tmp_path / "model"), tmp_path / "memory"
    time.sleep(2 * TICK_SECS)
    digest = digest_weights(folder, memory)
    (note,) = memory.iterdir()
    note.write_bytes(note.read_bytes()[:-5])
    assert digest_weights(folder, memory) == digest_weights(folder, note / "no folder") == digest


def test_a_hub_file_is_not_read_unless_it_was_edited_in_the_cache(tmp_path, reads):
    blob = tmp_path / "blobs" / hashlib.sha256(WEIGHTS).hexdigest()
    blob.parent.mkdir()
    blob.write_bytes(WEIGHTS)
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "config.json").write_bytes(b"{}")
    (snapshot / "model.safetensors").symlink_to(f"../blobs/{blob.name}")
    digest = fresh_digest(snapshot)
    assert not reads
    assert fresh_digest(save_model(tmp_path / "copy")) == digest
    time.sleep(TICK_SECS)
    blob.write_bytes(WEIGHTS[::-1])
    assert fresh_digest(snapshot) != digest


@pytest.mark.parametrize("how", ["edited", "folder swapped", "link moved", "note added"])
def test_weights_that_change_after_an_engine_has_begun_are_noticed(tmp_path, how):
    old, new, link = save_model(tmp_path / "old"), save_model(tmp_path / "new"), tmp_path / "link"
    link.symlink_to(old)
    time.sleep(TICK_SECS)
    began_ns = time.time_ns()
    time.sleep(TICK_SECS)
    if how == "edited":
        edit(old / "model.safetensors", 0)
    elif how == "folder swapped":
        old.rename(tmp_path / "gone")
        new.rename(old)
    elif how == "link moved":
        link.unlink()
        link.symlink_to(new)
    else:
        (old / "README.md").touch()
    assert bool(changed_since(link, began_ns)) == (how != "note added")
