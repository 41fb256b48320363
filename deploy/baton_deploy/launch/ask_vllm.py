"""Prints what vLLM finds on this machine or, if it is given an engine's flags, in their model.

It runs as a process of its own, which ends at once: what vLLM opens to find out, such as a device,
must not stay open in `baton`, nor pass to the engine that `baton engine` becomes.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys
from typing import Any

MARK = "found for baton: "  # vLLM logs to standard output too


def serve_module() -> Any:
    """Return the module of `vllm serve`, whose own program fails with the community CPU builds."""
    return importlib.import_module("vllm.entrypoints.cli.serve")


def parse_flags() -> argparse.Namespace:
    """Parse this program's flags as `vllm serve` does, with those that plug-ins add."""
    parser = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    parser = serve_module().ServeSubcommand().subparser_init(parser.add_subparsers())
    flags: argparse.Namespace = parser.parse_args()
    return flags


def _model() -> dict[str, object]:
    from vllm.engine.arg_utils import EngineArgs

    model = EngineArgs.from_cli_args(parse_flags()).create_model_config()
    layers = set(getattr(model.hf_text_config, "layer_types", None) or ())
    has_both = model.get_sliding_window() and {"sliding_attention", "full_attention"} <= layers
    other_kind = "an encoder-decoder model" if model.is_encoder_decoder else ""
    return {
        "context": model.max_model_len,
        "no_kv": "a pooling model" if model.runner_type == "pooling" else other_kind,
        "mixes_caches": bool(has_both or model.is_hybrid),
        "takes_media": model.is_multimodal_model,
    }


def _platform() -> dict[str, object]:
    from vllm.platforms import current_platform as platform

    variable = platform.device_control_env_var
    found: dict[str, object] = {
        "kind": platform.device_type and (platform.device_name or platform.device_type),
        "is_cpu": platform.is_cpu(),
        "variable": "" if variable.endswith("PLACEHOLDER") else variable,
        "listed": os.environ.get(variable, ""),  # ROCm has copied HIP_VISIBLE_DEVICES here by now
    }
    if platform.device_type and not platform.is_cpu():
        # A plug-in need not have either, and fails in its own way.
        with contextlib.suppress(Exception):
            found["count"] = int(platform.device_count())
        with contextlib.suppress(Exception):
            found["name"] = str(platform.get_device_name())
    return found


if __name__ == "__main__":
    print(f"\n{MARK}{json.dumps(_model() if sys.argv[1:] else _platform())}", flush=True)
