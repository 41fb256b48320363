"""Where the modules of the first release are now, and what only they keep alive."""

MOVED: dict[str, tuple[str, ...]] = {
    "check.answers": ("check.pairs.answers",),
    "check.blocks": ("check.pairs.blocks",),
    "check.command": ("commands.check",),
    "check.handover": ("check.pairs.handover",),
    "check.pair": ("check.pairs.pair",),
    "check.server": ("check.calls",),
    "check.sizing": ("check.pairs.sizing",),
    "choices": ("launch.choices",),
    "engine": ("commands.engine",),
    "machine": ("launch.machine",),
    "model": ("launch.model",),
    "offload": ("launch.offload",),
    "offload_server": ("commands.offload_server",),
    "options": ("commands.options",),
    "probe": ("commands.probe",),
    "process": ("launch.process",),
    "rbln": ("launch.rbln",),
    "sample": ("commands.sample",),
    "serve": ("commands.serve",),
    "up": ("commands.up",),
}
