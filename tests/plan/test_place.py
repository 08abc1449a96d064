"""`rewarm place`, its sampling on stand-in libraries, and gpu-check's pair on the CPU."""

import importlib.util
import json
import subprocess
from pathlib import Path

import pytest
from command import report, run

EXAMPLES = Path(__file__).parents[2] / "examples"
SHARES = ("memory", "bandwidth", "compute", "link")


def workload(name, *percents, more=""):
    shares = "".join(f'{share} = "{it}%"\n' for share, it in zip(SHARES, percents, strict=False))
    return f"[[workload]]\nname = {json.dumps(name)}\n{shares}{more}\n"


@pytest.fixture
def fleet(tmp_path):
    def write(*workloads, node='name = "a"\ngpus = 2'):
        (tmp_path / "fleet.toml").write_text(f"[[node]]\n{node}\n" + "".join(workloads))
        return tmp_path / "fleet.toml"

    return write


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    spec, folder = importlib.util.find_spec("nvidia"), tmp_path_factory.mktemp("monitors")
    roots = spec.submodule_search_locations if spec else []
    headers = [header for root in roots for header in Path(root).glob("*/include/nvml.h")]
    if not headers:
        pytest.skip("the Python package nvidia-nvml-dev is not installed")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-isystem", headers[0].parent]
    source, library = Path(__file__).with_name("monitors.cpp"), folder / "libnvidia-ml.so.1"
    subprocess.run(["c++", "-std=c++17", *flags, source, "-o", library], check=True)
    (folder / "libamd_smi.so").symlink_to(library)
    return folder


@pytest.fixture
def monitor(libraries, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=":")
    return lambda kind: monkeypatch.setenv("MONITOR", kind)


def test_the_example_packs_six_workloads_by_their_weights():
    placed = report("place", EXAMPLES / "fleet.toml")
    homes = {it["workload"]: (it["node"], it["gpus"]) for it in placed["placements"]}
    assert homes["summaries"] == homes["embeddings"] == ("gpu-b", ["0"])
    assert [gpu["workloads"] for gpu in placed["gpus"]].count(["chat"]) == 2
    assert (len(placed["gpus"]), placed["free_gpus"]) == (4, 4)
    variables = run("place", EXAMPLES / "fleet.toml", "--env", "chat")
    assert variables == "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,1\n"


def test_each_refusal_has_its_cause(fleet):
    path = fleet(
        workload("chat", 10, 10, 10, 10, more="latency_sensitive = true"),
        workload("small", 30, 10, 60, 0),
        workload("copier", 30, 10, 35, 90),
        workload("hungry", 10, 10, 70, 10),
        workload("huge", 96, 0, 0, 0),
        workload("wide", 1, 1, 1, 1, more="gpus = 4"),
    )
    reasons = {it["workload"]: it["reason"] for it in report("place", path, status=1)["refusals"]}
    assert reasons == {
        "hungry": "No GPU can take it: 1 kept for a latency-sensitive workload; "
        "1 where compute would pass 95%.",
        "huge": "Even alone, its memory of 96% passes the limit of 95%.",
        "wide": "No node has 4 GPUs.",
    }
    assert "Even alone" in run("place", path, "--env", "huge", status=1)


def test_a_model_that_no_node_lists_is_pointed_out(fleet):
    entries = [workload(name, 1, 1, 1, 1, more=f'model = "{name}"') for name in ("Qwen", "qwem")]
    placed = report("place", fleet(*entries, node='name = "a"\ngpus = 1\nmodels = ["qwen"]'))
    held, mistyped = (it["reason"] for it in placed["placements"])
    assert held.endswith("This node holds its weights.")
    assert mistyped.endswith('No node lists its model, "qwem".')


def test_names_stay_text(fleet):
    name = 'x", other: "$(true)\n\x1b[2J'
    path = fleet(workload(name, 1, 1, 1, 1), node=f"name = {json.dumps(name)}\ngpus = 1")
    selector = json.loads(run("place", path, "--selector", name))
    assert selector == {"nodeSelector": {"kubernetes.io/hostname": name}}
    assert "\x1b" not in run("place", path)
    path = fleet(workload("w", 1, 1, 1, 1), node='name = "a"\ngpus = ["0; true"]')
    assert "is no GPU's number or UUID" in run("place", path, "--env", "w", status=2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (workload("w", 1, 1, 1, more="link = 0.3"), "line 9: 0.3 has no unit"),
        (workload("w", 1, 1, 1, more='pcie = "1%"'), "line 9: unknown field `pcie`"),
        (workload("w", 1, 1, 1), 'line 4: "w" has no link share'),
        (workload(" ", 1, 1, 1, 1), "line 4: a workload needs a name"),
        (workload("w", 1, 1, 1, 1) * 2, "line 11: another workload has this one's name"),
    ],
)
def test_a_bad_fleet_is_named_by_line_and_cause(fleet, entry, message):
    assert message in run("place", fleet(entry), status=2)


@pytest.mark.parametrize(
    ("kind", "busy", "idle"),
    [
        ("ampere", [0.25, 0.4, 0.6, 0.2], [0.006, 0, 0, 0]),
        ("amd", [0.25, 0.4, 0.6, 0.2], [0, None, 0, None]),
    ],
)
def test_sampling_reads_each_share(monitor, kind, busy, idle):
    monitor(kind)
    gpus = report("place", "--sample", "200ms")["gpus"]
    assert [[gpu[share] for share in SHARES] for gpu in gpus] == [busy, idle]


def test_a_sample_is_a_fingerprint_and_a_nodes_load(monitor, fleet, tmp_path):
    monitor("hopper")
    sample = report("place", "--sample", "200ms")
    busy = sample["gpus"][0]
    assert [busy[share] for share in SHARES[:3]] == [0.25, 0.3, 0.55]
    # The stand-in's NVLink counter follows the clock, so a stall shifts its share from 0.5.
    assert busy["counters"]["nvlink_out"] > busy["counters"]["nvlink_in"] == 0
    (tmp_path / "now.json").write_text(json.dumps(sample))
    twin = workload("twin", more='fingerprint = "now.json"\nfingerprint_gpu = 0\nlink = "50%"')
    path = fleet(twin, node='name = "a"\nrunning = "now.json"')
    assert run("place", path, "--env", "twin") == "CUDA_VISIBLE_DEVICES=GPU-bbbb\n"


def test_sampling_with_no_gpu_says_why(monitor):
    monitor("none")
    assert "nvmlInit failed with status 9" in run("place", "--sample", "1s", status=2)


def test_the_pair_runs_on_the_cpu_and_leaves_nothing(monitor, tmp_path, monkeypatch):
    import torch
    from gpu_check import pair

    monitor("ampere")
    settings = {"DEADLINE_SECONDS": 280, "TURN_SECONDS": 0.05, "ROUNDS": 1, "SAMPLE": "200ms"}
    for name, value in settings.items():
        monkeypatch.setattr(pair, name, value)
    two = pair.Pair(torch.device("cpu"), tmp_path, seen := {})
    figures = {figure["name"]: figure for figure in two.share_a_gpu()}
    assert figures["copies slow by, beside products"]["under"] == 5
    assert figures["a step of products, alone"]["median"] > 0
    assert figures["sampled compute share of copies"]["median"] == 60
    assert figures["place gives products and products"]["met"]
    assert len(json.loads(json.dumps(seen))) == 4

    monkeypatch.setattr(pair, "DEADLINE_SECONDS", 0)
    late = pair.Pair(torch.device("cpu"), tmp_path, {})
    with pytest.raises(TimeoutError):
        list(late.share_a_gpu())
    assert [worker.process.wait() for worker in two.workers + late.workers] == [-9] * 4
