"""The alert rules and the dashboard in examples/, against what workers and gateways export."""

import json
import re
import subprocess

import yaml

from support.scraping import samples, total
from support.stack import ROOT, free_port, wait_until

ALERTS = ROOT / "examples/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "examples/grafana.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(tmp_path, command, content):
    (file := tmp_path / "input.yaml").write_text(yaml.safe_dump(content))
    ran = subprocess.run(["promtool", command, "rules", file], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_promtool_accepts_the_rules_and_the_dashboard_s_queries(tmp_path):
    queries = [each.replace("$__rate_interval", "1m") for each in QUERIES]
    rules = [*RULES, *({"record": f"q{n}", "expr": each} for n, each in enumerate(queries))]
    promtool(tmp_path, "check", {"groups": [{"name": "all", "rules": rules}]})


def test_each_alert_fires_on_its_fault_and_none_on_a_healthy_fleet(tmp_path):
    def fleet(**changes):
        series = {
            'queued_jobs{model="m"}': "5+0x30",
            'ready_workers{model="m"}': changes.get("workers", "1+0x30"),
            'running_jobs{model="m"}': "1+0x30",
            'seconds_since_last_step{model="m"}': changes.get("step", "0+0x30"),
            "engine_restarts_total": changes.get("restarts", "0+0x30"),
            'finished_jobs_total{model="m",finish_reason="error",code="invalid_job"}': "0+50x30",
            'finished_jobs_total{model="m",finish_reason="error",code="expired"}': changes.get(
                "failures", "0+0x30"
            ),
            'first_token_seconds_bucket{priority="high",le="10"}': changes.get("quick", "0+9x30"),
            'first_token_seconds_bucket{priority="high",le="30"}': "0+9x30",
            'first_token_seconds_bucket{priority="high",le="+Inf"}': "0+9x30",
            'http_requests_total{status="200"}': "0+9x30",
            'http_requests_total{status="503"}': changes.get("errors", "0+0x30"),
        }
        return [{"series": f"tokenspool_{name}", "values": each} for name, each in series.items()]

    faults = {
        "TokenspoolNoWorker": {"workers": "0+0x30"},
        "TokenspoolEngineStalled": {"step": "0+60x30"},
        "TokenspoolEngineRestarting": {"restarts": "0+1x30"},
        "TokenspoolJobsFailing": {"failures": "0+9x30"},
        "TokenspoolSlowFirstToken": {"quick": "0+0x30"},
        "TokenspoolGatewayErrors": {"errors": "0+9x30"},
    }
    assert faults.keys() == {rule["alert"] for rule in RULES}
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "25m"}
    tests = [
        {
            "interval": "1m",
            "input_series": fleet(**fault),
            "promql_expr_test": [
                firing
                | {"exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * bool(name)}
            ],
        }
        for name, fault in [*faults.items(), (None, {})]
    ]
    promtool(tmp_path, "test", {"rule_files": [str(ALERTS)], "tests": tests})


def test_every_metric_and_label_that_they_name_is_exported(client, start_gateway, start_worker):
    port = free_port()
    start_worker(metrics_port=port)
    gateway = start_gateway()
    gateway.openai.completions.create(
        model="m", prompt="Hi", max_tokens=9, extra_body={"priority": "high"}
    )
    list(client.map([{"prompt": "fail"}], priority="low"))
    assert total(port, "time_between_tokens_seconds_count", model="m", priority="high") == 8
    assert total(port, "finished_jobs_total", priority="low", code="engine_failed") == 1
    wait_until(lambda: total(port, "seconds_since_last_step") > 0.2)

    exported = {each.name: {*each.labels} for p in (port, gateway.port) for each in samples(p)}
    variable = DASHBOARD["templating"]["list"][1]["query"]
    for query in (variable, *QUERIES, *(rule["expr"] for rule in RULES)):
        names = re.findall(r"tokenspool_\w+", query)
        assert names
        assert {*names} <= exported.keys(), query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", query)))
        labels = {*grouped, *re.findall(r'(\w+)(?:=|!=|=~|!~)"', query)} - {"instance"}
        assert labels <= set().union(*map(exported.get, names)), query
