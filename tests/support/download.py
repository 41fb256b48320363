"""Downloads the tests' model, once and before any engine starts."""

from huggingface_hub import hf_hub_download, list_repo_files, model_info

from tests.support.engines import MODEL

# File by file, because a mirror of the hub may name a commit for `main` that it cannot list, and
# another in the files' own headers. Engines use either, and the weights are stored once.
if __name__ == "__main__":
    names = [name for name in list_repo_files(MODEL) if "/" not in name]
    for revision in ("main", model_info(MODEL).sha):
        for name in names:
            if name.endswith((".json", ".safetensors", ".txt")):
                hf_hub_download(MODEL, name, revision=revision)
