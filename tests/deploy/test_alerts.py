"""Each shipped alert fires on the trouble that it is for, under Prometheus's own rule tester."""

import json
import subprocess

import pytest
import yaml

from tests.support.outside.programs import program
from tests.support.outside.prometheus import ALERTS

RISING, ZERO = "0+60x30", "0+0x30"  # a sample a minute
TICKETS = {'baton_phase_seconds_count{phase="prefill_leg"}': "0+600x30"}
LATE = {
    'baton_streams_within_target_total{target="both"}': "0+50x30",
    "baton_streams_total": RISING,
}
TROUBLES = {
    "BatonProxyDown": {'up{role="proxy"}': ZERO},
    "BatonPoolEmpty": {'baton_pool_engines{role="decode"}': ZERO},
    "BatonEngineOut": {'baton_engine_healthy{role="decode",url="http://d"}': ZERO},
    "BatonServerErrors": {
        'baton_requests_total{outcome="server_error"}': RISING,
        'baton_requests_total{outcome="ok"}': "0+3000x30",
    },
    "BatonStreamsLost": {'baton_stream_resumes_total{how="failed"}': "0+0x25 1+0x4"},
    "BatonRefusingRequests": {'baton_queue_refusals_total{reason="overload"}': RISING},
    "BatonPoolIsBottleneck": {
        'baton_pool_waiting_requests{role="prefill"}': "3+0x30",
        'baton_pool_engines{role="prefill"}': "2+0x30",
    },
    "BatonMissingTargets": {**LATE, "baton_targets_apply": "1+0x30"},
    "BatonNotSplitting": {'baton_unsplit_requests_total{reason="no_ticket"}': RISING},
    "BatonTransfersFailing": {
        'vllm:baton_recomputes_total{reason="lease_gone"}': RISING,
        **TICKETS,
    },
    "BatonDamagedKV": {'vllm:baton_recomputes_total{reason="checksum"}': "0+0x5 1+0x24"},
    "BatonLeasesExpiring": {"vllm:baton_expired_leases_total": RISING},
    "BatonProxyBusy": {'process_cpu_seconds_total{role="proxy"}': "0+45x30"},
    "BatonSeveralDeciders": {f'baton_decides{{pod="{pod}"}}': "1+0x30" for pod in "ab"},
}
NO_TROUBLE = {
    'up{role="decode"}': ZERO,  # as while it compiles
    'baton_requests_total{outcome="client_error"}': RISING,
    'baton_unsplit_requests_total{reason="short_prompt"}': RISING,
    'vllm:baton_recomputes_total{reason="needs_logits"}': RISING,
    'baton_stream_resumes_total{how="replayed"}': RISING,
    'process_cpu_seconds_total{role="decode"}': RISING,
    "baton_targets_apply": ZERO,
    'baton_decides{namespace="one",pod="a"}': "1+0x30",
    'baton_decides{namespace="one",pod="b"}': "0+0x27 1+0x2",  # as in a short partition
    'baton_decides{namespace="another",pod="a"}': "1+0x30",
    **LATE,
    **TICKETS,
}


def test_no_alert_goes_untested():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(TROUBLES)


@pytest.mark.parametrize("name", [*TROUBLES, None])
def test_an_alert_fires_on_its_trouble_and_no_other_does(name, tmp_path):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] if name else [],
    }
    series = [{"series": k, "values": v} for k, v in TROUBLES.get(name, NO_TROUBLE).items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (path := tmp_path / "case.yaml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "tests": [case]})
    )
    done = subprocess.run(
        [program("promtool"), "test", "rules", path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
