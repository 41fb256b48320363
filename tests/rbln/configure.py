"""Print what vLLM, with the vendor's plug-in, makes of `baton engine`'s flags and variables."""

import json
import os
import sys

import tests.rbln.plug_in  # noqa: F401
from baton_deploy.commands import engine
from baton_deploy.launch import rbln
from baton_deploy.launch.facts import Facts
from baton_deploy.launch.offload import Offload
from baton_proxy.fleet.engine import Role

folder = sys.argv[1]
choices = rbln.find_npus().choose(Role.DECODE, folder, [], os.environ, Facts())
os.environ.update(choices.environment)
command = engine.vllm_command(Role.DECODE, folder, {}, ["--skip-tokenizer-init"], choices)

from vllm.config import KVTransferConfig  # noqa: E402
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

registry._run_in_subprocess = lambda inspect: inspect()  # where the stand-ins are
parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
given, rest = parser.parse_known_args(command[3:])
config = AsyncEngineArgs.from_cli_args(given).create_engine_config()
scheduler = config.scheduler_config
sizes = [config.cache_config.block_size, scheduler.max_num_batched_tokens, scheduler.max_num_seqs]
lmcache = KVConnectorFactory.get_connector_class(KVTransferConfig(**Offload().child(1024).entry))
print(json.dumps([scheduler.scheduler_cls, sizes, rest, lmcache.__module__]))
