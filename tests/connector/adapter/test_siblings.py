"""BatonConnector under `MultiConnector`, beside a child that has a handshake of its own."""

from dataclasses import dataclass

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.support.scheduled import ScheduledEngine, hand_over, prompt, run_until_idle


@dataclass
class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class Nothing(base.KVConnectorMetadata):
    pass


class Greeter(base.KVConnectorBase_V1, base.SupportsHMA):
    """It moves no KV. As NixlConnector does, it refuses any handshake but its own."""

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata(self, metadata):
        assert metadata == {0: Greeting()}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = _nothing


GREETER = {"kv_connector": "Greeter", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


@pytest.fixture(params=["before", "after"])
def pair(request, closing):
    return [
        closing(ScheduledEngine(role, **{request.param: [GREETER]}))
        for role in ("kv_producer", "kv_consumer")
    ]


def test_requests_that_come_before_the_first_step_still_cross(pair):
    prefill, decode = pair
    assert hand_over(prefill, decode, prompt(1, 300)) == prefill.sent_bytes > 0
    assert (decode.transfers, decode.recomputes) == (1, [])


def test_an_idle_engine_steps_until_it_has_the_handshake(pair):
    prefill, _ = pair
    assert not prefill.is_idle()
    run_until_idle(prefill)


def test_a_ticket_that_is_aborted_before_the_first_step_is_released(pair):
    prefill, decode = pair
    decode.add("left", prompt(1, 300), prefill.ticket(prompt(1, 300)))
    decode.abort("left")
    run_until_idle(prefill, decode)  # the lease would last for ten minutes
