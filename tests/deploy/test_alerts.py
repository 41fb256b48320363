"""The shipped alerts and the dashboard's sums, under Prometheus's own rule tester."""

import json
import subprocess

import pytest
import yaml

from tests.support.deployed.chart import check_promql
from tests.support.outside.programs import program
from tests.support.outside.prometheus import ALERTS, DASHBOARD

RISING, ZERO = "0+60x30", "0+0x30"  # a sample a minute
TICKETS = {'baton_phase_seconds_count{phase="prefill_leg"}': "0+600x30"}
LATE = {
    'baton_streams_within_target_total{target="both"}': "0+50x30",
    "baton_streams_total": RISING,
}
TROUBLES = {
    "BatonProxyDown": {'up{role="proxy"}': ZERO},
    "BatonPoolEmpty": {
        'baton_pool_engines{role="decode",model="a"}': ZERO,
        'baton_pool_engines{role="decode",model="b"}': "1+0x30",
    },
    "BatonEngineOut": {'baton_engine_healthy{role="decode",model="a",url="http://d"}': ZERO},
    "BatonServerErrors": {
        'baton_requests_total{outcome="server_error"}': RISING,
        'baton_requests_total{outcome="ok"}': "0+3000x30",
    },
    "BatonStreamsLost": {'baton_stream_resumes_total{how="failed"}': "0+0x25 1+0x4"},
    "BatonRefusingRequests": {'baton_queue_refusals_total{reason="overload"}': RISING},
    "BatonPoolIsBottleneck": {
        'baton_pool_waiting_requests{role="prefill",model="a"}': "3+0x30",
        'baton_pool_engines{role="prefill",model="a"}': "2+0x30",
        'baton_pool_waiting_requests{role="prefill",model="b"}': "3+0x30",
        'baton_pool_engines{role="prefill",model="b"}': "9+0x30",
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
    model = ',model="a"' if 'model="a"' in "".join(TROUBLES.get(name, ())) else ""
    firing = {
        "expr": 'count by (alertname, model) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{name}"{model}}}', "value": 1}] if name else [],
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


def query_of(title):
    (panel,) = (p for p in json.loads(DASHBOARD.read_text())["panels"] if p["title"] == title)
    query = panel["targets"][0]["expr"]
    return query.replace("$namespace", ".*").replace("$__rate_interval", "5m")


def test_the_panels_of_engines_leave_out_the_proxys_gauges_of_the_same_names(tmp_path):
    servers = {'role="both",instance="e",engine="0"': 1, 'role="proxy",instance="p"': 7}
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    series = {f"vllm:{n}{{{labels}}}": f"{v}+0x20" for n in names for labels, v in servers.items()}
    expected = {
        query_of(title): [{"labels": '{role="both",instance="e"}', "value": value}]
        for title, value in (("Requests on each engine", 2), ("KV memory", 1))
    }
    check_promql(tmp_path, series, expected)


def test_the_panels_of_pools_keep_models_apart_and_count_each_once(tmp_path):
    models = {"a": 1, "b": 4}
    names = ("pool_engines", "engines_wanted", "pool_waiting_requests", "pool_busy_ratio")
    series = {
        f'baton_{name}{{role="both",model="{model}",pod="{replica}"}}': f"{value}+0x20"
        for name in names
        for model, value in models.items()
        for replica in "pq"
    }
    each = [{"labels": f'{{role="both",model="{m}"}}', "value": v} for m, v in models.items()]
    expected = {query_of(title): each for title in ("Engines wanted", "Waiting for a pool", "Busy")}
    expected |= {query_of(f"{role} engines"): [{"value": 5}] for role in ("Prefill", "Decode")}
    check_promql(tmp_path, series, expected)
