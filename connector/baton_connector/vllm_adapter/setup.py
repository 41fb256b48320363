"""What one engine's connector is to do and where it listens, read from vLLM's configuration."""

import logging

from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from baton_connector.layout.groups import Kind
from baton_connector.settings import Settings, read_settings, read_signer
from baton_connector.transfer.options import Options
from baton_connector.transport.tcp import Listener
from baton_connector.vllm_adapter import vendor
from baton_connector.vllm_adapter.adapters import Adapters
from baton_connector.vllm_adapter.identity import hashes_media
from baton_connector.vllm_adapter.releases import can_recompute, check_engine
from baton_connector.vllm_adapter.requirements import check_vllm
from baton_connector.vllm_adapter.specs import read_groups
from baton_connector.vllm_adapter.stats import StatsRecorder
from baton_connector.vllm_adapter.weights import begin_digest, check_weights_have_a_name, started_ns
from baton_connector.wire.address import Address, Endpoint

logger = logging.getLogger("vllm.baton")


class Setup:
    """One engine's roles, settings and ports. Each data-parallel rank takes a run of ports."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig) -> None:
        check_vllm()
        transfer, parallel = config.kv_transfer_config, config.parallel_config
        assert transfer is not None
        self.groups = read_groups(cache)
        check_engine(config, self.groups)
        vendor.check_engine(config, self.groups)
        self.settings = read_settings(transfer.kv_connector_extra_config)
        check_weights_have_a_name(config, self.settings.weights_id)
        begin_digest(config, self.settings.weights_id)  # unless the plug-in has
        self.signer = read_signer()
        self.prefills: bool = transfer.is_kv_producer
        self.decodes: bool = transfer.is_kv_consumer
        self.stats = StatsRecorder()
        self.adapters = Adapters(started_ns(config), self.stats.adapter)
        self.recomputes = transfer.kv_load_failure_policy == "recompute"
        # A state that has no block for each prefix is never cached.
        has_prefixes = all(g.block_size and g.kind is not Kind.LOCAL for g in self.groups)
        can_share = has_prefixes and can_recompute()
        wants = self.prefills if (given := self.settings.lends_cache) is None else given
        self.lends_cache = wants and can_share and bool(config.cache_config.enable_prefix_caching)
        self.fetches = can_share and self.recomputes  # or a failed fetch would fail its request
        self.listens = self.prefills or self.lends_cache
        self.hashes_media = hashes_media(config)
        self._first_port = parallel.data_parallel_index * (1 + parallel.world_size)

    def options(self) -> Options:
        given = self.settings
        return Options(self.signer, given.transport, given.encryption, given.most_connections)

    def control_endpoint(self) -> Endpoint:
        return self._endpoints(0)[0]

    def kv_endpoints(self, rank: int) -> list[Endpoint]:
        return self._endpoints(1 + rank)  # the workers' ports follow the control port

    def _endpoints(self, offset: int) -> list[Endpoint]:
        """Choose addresses. A decode engine with a prefill engine's settings must still start."""
        if not self.prefills:
            try:
                for endpoint in self._as_set(self.settings, offset):
                    Listener(endpoint.listen, lambda _: None, 1).close()
            except (OSError, ValueError) as error:
                logger.warning("%s. This decode engine lends its cache on a free port", error)
                return self._as_set(Settings(), offset)
        return self._as_set(self.settings, offset)

    def _as_set(self, settings: Settings, offset: int) -> list[Endpoint]:
        port = settings.port_at(self._first_port + offset)
        hosts = settings.hosts(self.signer, get_ip)
        return [Endpoint(Address(listen, port), told) for listen, told in hosts]
