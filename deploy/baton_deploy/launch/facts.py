"""What kind of model an engine serves. Unless `config.json` leaves no doubt, vLLM is asked."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import click

from baton_deploy.launch import machine, model
from baton_deploy.launch.flags import names_in, read_flags

_USUAL_CLASS = re.compile(r"ForCausalLM$|LMHeadModel$")
_OTHER_LIMIT = re.compile(r"max_seq|seq_len|model_max_length|max_target")
_CHANGE_THE_MODEL = {
    *("runner", "convert", "hf-overrides", "hf-config-path", "config-format", "revision"),
    "disable-sliding-window",  # the window then limits the context
}


class Facts(NamedTuple):
    context: int | None = None
    no_kv: str = ""  # what the model is, if it has no KV that a connector could move
    mixes_caches: bool = False  # these two are as far as is known
    takes_media: bool = False


def find_facts(name: str, vllm_flags: Sequence[str], must_ask: bool = False) -> Facts:
    """Find them. Asking takes as long as importing vLLM, so a usual language model is spared it."""
    name = read_flags(vllm_flags).model or name
    config, guess = model.read_config(name), Facts(model.context_tokens(name))
    classes = config.get("architectures") or ()
    is_usual = (
        any(_USUAL_CLASS.search(str(each)) for each in classes)
        and guess.context
        and not any(map(_OTHER_LIMIT.search, config))
        and not model.find_file(name, "modules.json")  # which makes any model an embedding model
    )
    is_in_doubt = classes and (must_ask or not is_usual)
    if not (is_in_doubt or names_in(vllm_flags) & _CHANGE_THE_MODEL):
        return guess
    try:
        return Facts(**machine.ask_vllm("read the model", "--model", name, *vllm_flags))
    except click.ClickException:  # the engine fails likewise and says why, or it needed no help
        return guess
