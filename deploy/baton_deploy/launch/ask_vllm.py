"""Prints what vLLM finds on this machine.

It runs as a process of its own, which ends at once: what vLLM opens to find out, such as a device,
must not stay open in `baton`, nor pass to the engine that `baton engine` becomes.
"""

import contextlib
import json
import os

MARK = "platform for baton: "  # vLLM logs to standard output too


def main() -> None:
    from vllm.platforms import current_platform as platform

    variable = platform.device_control_env_var
    found = {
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
    print(f"\n{MARK}{json.dumps(found)}", flush=True)


if __name__ == "__main__":
    main()
