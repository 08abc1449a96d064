"""The manifests in `deploy/`, as far as they can be checked without a cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
MONITORING = DEPLOY / "components" / "monitoring"
OLDEST_KUBERNETES = "1.30"
CUSTOM_GROUPS = ("keda.sh", "karpenter.sh", "karpenter.k8s.aws", "monitoring.coreos.com")
EXISTING = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: mine, labels: {rewarm/patch: "true"}}
spec:
  selector: {matchLabels: {app: mine}}
  template:
    metadata: {labels: {app: mine}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai
          args: [my/model, --dtype=half]
          env: [{name: MINE, value: kept}]
          livenessProbe: {tcpSocket: {port: 8000}, initialDelaySeconds: 300}
"""


def run(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed: `make test` gets it with micromamba or apt")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder):
    objects = yaml.safe_load_all(run("kustomize", "build", folder))
    return {(it["kind"], it["metadata"]["name"]): it for it in objects}


def compose(folder, resource, component):
    parts = {"resources": [resource], "components": [DEPLOY / "components" / component]}
    parts = {name: [os.path.relpath(path, folder)] for name, [path] in parts.items()}
    (folder / "kustomization.yaml").write_text(json.dumps(parts))
    return build(folder)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folders = ["base", "karpenter", "overlays/production", "overlays/staging"]
    built = {name.split("/")[-1]: build(DEPLOY / name) for name in folders}
    production = DEPLOY / "overlays" / "production"
    built["sentinel"] = compose(tmp_path_factory.mktemp("sentinel"), production, "sentinel")
    (mine := tmp_path_factory.mktemp("existing") / "mine.yaml").write_text(EXISTING)
    return built | {"existing": compose(mine.parent, mine, "existing")}


def distinct(built, is_custom):
    objects = {json.dumps(it): it for objects in built.values() for it in objects.values()}
    is_of = lambda it: it["apiVersion"].split("/")[0].endswith(CUSTOM_GROUPS)  # noqa: E731
    return [it for it in objects.values() if is_of(it) == is_custom]


def test_kubernetes_own_kinds_fit_its_schemas(built):
    for found in distinct(built, is_custom=False):
        kubernetes_validate.validate(found, OLDEST_KUBERNETES, strict=True)


def without_unknown_fields(schema):
    """The API server drops them silently, so a misspelling would pass."""
    if not isinstance(schema, dict):
        return schema
    strict = {name: without_unknown_fields(it) for name, it in schema.items()}
    return (
        {"additionalProperties": False} | strict
        if "properties" in schema and "type" in schema
        else strict
    )


def test_custom_kinds_fit_the_definitions_of_a_cluster(built):
    if not (path := os.environ.get("CRDS")):
        pytest.skip("set CRDS to a file of `kubectl get crd -o yaml` to check the custom kinds")
    schemas = {
        (f"{it['spec']['group']}/{version['name']}", it["spec"]["names"]["kind"]): version["schema"]
        for it in yaml.safe_load(Path(path).read_text())["items"]
        for version in it["spec"]["versions"]
    }
    for found in distinct(built, is_custom=True):
        schema = schemas[found["apiVersion"], found["kind"]]["openAPIV3Schema"]
        jsonschema.Draft4Validator(without_unknown_fields(schema)).validate(found)


def test_the_parts_name_one_another(built):
    objects = built["production"]
    [settings] = [it["data"] for it in objects.values() if "MODEL" in it.get("data", ())]
    scaled = objects["ScaledObject", "rewarm"]["spec"]
    route = objects["InterceptorRoute", scaled["triggers"][0]["metadata"]["interceptorRoute"]]
    service = objects["Service", route["spec"]["target"]["service"]]["spec"]
    pod = objects["Deployment", scaled["scaleTargetRef"]["name"]]["spec"]["template"]
    assert route["spec"]["target"]["port"] == service["ports"][0]["port"]
    for selector in (
        service["selector"],
        objects["PodMonitor", "rewarm"]["spec"]["selector"]["matchLabels"],
    ):
        assert selector.items() <= pod["metadata"]["labels"].items()
    node = built["karpenter"]["NodePool", "rewarm-gpu"]["spec"]["template"]
    assert pod["spec"]["nodeSelector"].items() <= node["metadata"]["labels"].items()
    listing = objects["InterceptorRoute", "rewarm-models"]["spec"]["coldStart"]["placeholder"]
    assert json.loads(listing["response"]["body"])["data"][0]["id"] == settings["MODEL"]
    floors = [
        built[it]["ScaledObject", "rewarm"]["spec"]["minReplicaCount"]
        for it in ("staging", "sentinel")
    ]
    assert floors == [0, 1]


def test_the_patch_keeps_what_is_the_users(built):
    [ours] = built["base"]["Deployment", "rewarm"]["spec"]["template"]["spec"]["containers"]
    [theirs] = built["existing"]["Deployment", "mine"]["spec"]["template"]["spec"]["containers"]
    assert theirs["args"] == ["my/model", "--dtype=half"] and theirs["command"] == ours["command"]
    key, *settings = ours["env"]
    assert key["valueFrom"]["secretKeyRef"] == {"name": "rewarm", "key": "VLLM_API_KEY"}
    assert all(it in theirs["env"] for it in [*settings, {"name": "MINE", "value": "kept"}])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert theirs[probe] == ours[probe] | {"httpGet": ours[probe]["httpGet"] | {"port": 8000}}


def test_the_jobs_commands_run(built, tmp_path, clean_environment):
    header = json.dumps({"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (model := tmp_path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"1"
    )
    pull = built["production"]["DaemonSet", "rewarm-pull"]["spec"]["template"]["spec"]
    gc = built["production"]["CronJob", "rewarm-gc"]["spec"]["jobTemplate"]["spec"]["template"][
        "spec"
    ]
    for job in (pull["initContainers"][0], gc["containers"][0]):
        env = {"REWARM_REMOTE": f"file://{tmp_path}/remote", "REWARM_DISK": "64MiB"}
        env["XDG_CACHE_HOME"] = str(tmp_path / job["name"])
        words = [word.replace("$(MODEL)", str(model)) for word in job["command"]]
        subprocess.run([sys.executable, "-m", *words], env=os.environ | env, check=True)


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [
        it["expr"].replace("$__rate_interval", "1m") for panel in panels for it in panel["targets"]
    ]
    rules = [{"record": f"query{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules")


def test_each_alert_fires_for_a_sick_pod_and_none_for_a_well_one_or_at_zero(tmp_path):
    spec = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
    (tmp_path / "rules").write_text(json.dumps(spec))
    run("promtool", "check", "rules", tmp_path / "rules")
    # Each series of a pod that is well, and of one that is sick. After an hour both are gone.
    series = {
        "rewarm_serve_queue_capacity{": ("256+0x60", "256+0x60"),
        "rewarm_serve_failures_total{": ("0+0x45 1+0x14", "0+1x60"),
        'rewarm_serve_state{state="starting",': ("1+0x10 0+0x49", "1+0x60"),
        'rewarm_serve_refused_requests_total{reason="unauthorized",': ("0+9x60", "0+9x60"),
        'rewarm_serve_refused_requests_total{reason="queue_full",': ("0+0x60", "0+1x60"),
        "vllm:rewarm_remote_up{": ("1+0x45 0+0x14", "0+0x60"),
        "vllm:rewarm_damaged_blocks_total{": ("0+0x60", "0+1x60"),
        "vllm:rewarm_dropped_blocks_total{": ("0+0x45 5+0x14", "0+1x60"),
    }
    inputs = [
        {"series": f'{name}job="j",instance="{pod}"}}', "values": f"{values} stale"}
        for name, both in series.items()
        for pod, values in zip(("well", "sick"), both, strict=True)
    ]
    names = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yaml").read_text())
    firing = [{"labels": f'{{alertname="{it}",instance="sick"}}', "value": 1} for it in names]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    checks = [
        {"expr": query, "eval_time": time, "exp_samples": samples}
        for time, samples in [("50m", firing), ("62m", []), ("3h", [])]
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test").write_text(json.dumps({"rule_files": ["rules"], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test")
