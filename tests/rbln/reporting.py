"""The vendor's worker, which says what it was given and ends before it would need an NPU."""

import json
import os
import time
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm_rbln.v1.worker.rbln_worker import RBLNWorker


class Worker(RBLNWorker):
    def _init_device_env(self):
        super()._init_device_env()
        transfer, folder = self.vllm_config.kv_transfer_config, Path(self.model_config.model)
        report = {
            "npus": os.environ[current_platform.device_control_env_var],
            "connector": transfer and KVConnectorFactory.get_connector_class(transfer).__name__,
        }
        (folder / f"rank-{self.parallel_config.data_parallel_index}").write_text(json.dumps(report))
        while len(list(folder.glob("rank-*"))) < self.parallel_config.data_parallel_size:
            time.sleep(0.1)
        raise SystemExit(1)
