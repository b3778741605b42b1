"""Each alert fires on its own fault, by promtool's simulation."""

import json

import pytest
import yaml

from tests.chart.rendering import CHART, MONITORED, render
from tests.deploy.prometheus import promtool, write_rules

RULES = CHART / "files" / "alerts.yaml"
STEADY, ZERO, RISING = "1x90", "0x90", "0+60x90"
HEALTHY = {
    'ready{role="router"}': STEADY,
    'ready{role="decode"}': STEADY,
    'info{model="chat",system_fingerprint="a"}': STEADY,
    'info{model="chat",system_fingerprint=""}': STEADY,
    'info{model="coder",system_fingerprint="c"}': STEADY,
    'model_decode_workers{model="chat"}': STEADY,
    'model_decode_workers{model="coder"}': STEADY,
    "weights_failures{}": ZERO,
    "replies_total{}": RISING,
    "scores_total{}": ZERO,
    'failures_total{cause="cancelled"}': RISING,
    'time_to_first_token_seconds_bucket{le="1"}': RISING,
    'time_to_first_token_seconds_bucket{le="20"}': RISING,
    'time_to_first_token_seconds_bucket{le="+Inf"}': RISING,
}
FAULTS = {
    "": {},
    "KvrelayNoRouter": {'ready{role="router"}': "_x90"},
    "KvrelayNoDecodeWorker": {
        'ready{role="decode"}': ZERO,
        'model_decode_workers{model="chat"}': ZERO,
        'model_decode_workers{model="coder"}': ZERO,
    },
    "KvrelayModelHasNoDecodeWorker": {'model_decode_workers{model="coder"}': ZERO},
    "KvrelayWeightsDoNotLoad": {"weights_failures{}": STEADY},
    "KvrelayRequestsFail": {'failures_total{cause="internal"}': "0+1x90"},
    "KvrelayOverloaded": {'refusals_total{cause="too_slow"}': RISING},
    "KvrelaySlowFirstToken": {'time_to_first_token_seconds_bucket{le="1"}': ZERO},
    "KvrelayRecomputesKv": {'fallbacks_total{cause="store_full"}': RISING},
    "KvrelayCorruptKv": {"checksum_failures_total{}": "0x75 1x14"},
    "KvrelayKvMemoryShort": {"preemptions_total{}": RISING},
    "KvrelayStoreDiskFails": {'disk_errors_total{cause="io"}': RISING},
    "KvrelayRedisUnreachable": {"index_degraded{}": STEADY},
    "KvrelayWorkersDiffer": {'info{model="chat",system_fingerprint="b"}': STEADY},
}


@pytest.fixture(autouse=True)
def _needs_programs(program):
    program("promtool"), program("helm")


def test_promtool_accepts_the_rules_alone_and_as_rendered(tmp_path):
    promtool("check", "rules", RULES, write_rules(render(MONITORED), tmp_path / "rules.json"))
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == FAULTS.keys() - {""}


@pytest.mark.parametrize("alert", FAULTS)
def test_a_fault_fires_its_alert_and_no_other(alert, tmp_path):
    series = [
        {"series": "kvrelay_" + name.replace("{", '{job="kvrelay",'), "values": values}
        for name, values in (HEALTHY | FAULTS[alert]).items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "80m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (path := tmp_path / "case.json").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [case]})
    )
    promtool("test", "rules", path)
