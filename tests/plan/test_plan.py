"""`rewarm plan`: its example, its inputs as people save them, and its page."""

import json
import re
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from command import report, run
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAN = """[sla]
first_token = "2s"
percentile = 95
[prices]
gpu_hour = 4
[traffic]
csv = "traffic.csv"
unit = "requests"
prompt_tokens = 1000
output_tokens = 100
[wake]
engine_start = "30s"
source_rate = "1 GB/s"
[replica]
weights = "10GB"
concurrency = 8
prefill_tokens_per_second = 10000
time_per_output_token = "20ms"
"""
MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
HOURS = [(MONDAY + timedelta(hours=it), 1250.5 * (it % 24 == 9) + it % 3) for it in range(168)]


def sheet(time="{:%Y-%m-%d %H:%M}", separator=",", number=str, hours=HOURS):
    time = time if callable(time) else time.format
    rows = (f"{time(at)}{separator}{number(count)}\n" for at, count in hours)
    return f"time{separator}requests\n" + "".join(rows)


def on_its_side(count):
    """A column for each time."""
    times = (f",{MONDAY + timedelta(minutes=it):%Y-%m-%d %H:%M}" for it in range(count))
    return f"time{''.join(times)}\nrequests{',1500' * count}\n"


def german(count):
    return f"{count:,.1f}".translate(str.maketrans(",.", ".,"))


def write(folder, text=PLAN, traffic=None):
    traffic = traffic or sheet()
    (folder / "traffic.csv").write_bytes(traffic.encode() if isinstance(traffic, str) else traffic)
    (folder / "plan.toml").write_text(text)
    return folder / "plan.toml"


def by_name(rows):
    return {row["name"]: row for row in rows}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return report("plan", write(tmp_path_factory.mktemp("clean")))["strategies"]


def test_the_example_derives_its_costs_from_hourly_prices():
    plan = report("plan", EXAMPLES / "plan.toml")
    strategies = by_name(plan["strategies"])
    assert strategies["always on"]["costs"]["gpu_hours"] == pytest.approx(8 * 8760 * 4)
    assert strategies["always on"]["costs"]["operations"] == pytest.approx(60_000, rel=0.001)
    assert strategies["business hours"]["costs"]["gpu_hours"] == pytest.approx(100_000, rel=0.02)
    for it in strategies.values():
        assert list(it["costs"]) == ["gpu_hours", "electricity", "storage", "network", "operations"]
        assert sum(it["costs"].values()) == pytest.approx(it["cost_per_year"])
    least = min(it["cost_per_year"] for it in strategies.values() if it["meets_sla"])
    assert 60_000 < strategies[plan["recommendation"]]["cost_per_year"] == least < 80_000
    swept = [step["with_rewarm"]["cost_per_year"] for step in plan["sweep"]]
    assert swept == sorted(swept)
    assert {it["basis"] for it in plan["inputs"]} == {"assumed"}


def test_a_wake_on_a_new_host_brings_weights_and_history_over_the_link():
    wake = report("plan", EXAMPLES / "plan-wake.toml")["wakes"][1]
    link_seconds = (3.42e9 + 4134 * 192 * 1024) / 169e6
    assert wake["seconds"] == pytest.approx(35.6 + link_seconds + 0.1)


def test_each_failure_names_its_limit(clean, tmp_path):
    assert by_name(clean)["on demand"]["meets_sla"]
    strict = PLAN.replace("percentile = 95", 'percentile = "p99.9"')
    strategies = by_name(report("plan", write(tmp_path, strict))["strategies"])
    assert strategies["always on"]["meets_sla"]
    for name, limit in [("business hours", "closed hours"), ("on demand", "wake from zero")]:
        assert (strategies[name]["meets_sla"], strategies[name]["limited_by"]) == (False, limit)
    quota = PLAN.replace("[prices]", "concurrency = 9\n[scaling]\nmax_replicas = 1\n[prices]")
    for text, limit in [(PLAN.replace('"2s"', '"50ms"'), "long prompts"), (quota, "fleet size")]:
        plan = report("plan", write(tmp_path, text), status=1)
        assert (plan["recommendation"], plan["strategies"][0]["limited_by"]) == (None, limit)


SAVED = {
    "German Excel": "\ufeffLast, Woche 10;\n;\n" + sheet("{:%d.%m.%Y %H:%M}", ";", german) + ";\n",
    "American Excel": sheet("{:%-m/%-d/%y %-I:%M %p}", number='"{:,}"'.format).replace(
        "\n", "\r\n"
    ),
    "day first": sheet("{:%d/%m/%Y %H:%M}") + "\nTotal,8921.5\nSource: the gateway\n",
    "Unicode text": sheet(separator="\t").encode("utf-16"),
    "Grafana": "sep=,\n" + sheet(lambda at: int(at.timestamp() * 1000)).replace(",0.0", ","),
    "no header": sheet("{:%Y-%m-%dT%H:%M:%SZ}").split("\n", 1)[1],
    "date and hour, newest first": "date," + sheet("{0:%d %b %Y},{0.hour}", hours=HOURS[::-1]),
}


@pytest.mark.parametrize("kind", SAVED)
def test_traffic_as_people_save_it_gives_the_same_plan(clean, tmp_path, kind):
    assert report("plan", write(tmp_path, traffic=SAVED[kind]))["strategies"] == clean


@pytest.mark.parametrize(
    ("traffic", "message"),
    [
        (sheet("{:%d/%m/%Y %H:%M}", hours=HOURS[:24]), 'line 2: "02/03/2026 00:00" may be'),
        (sheet(separator=";", number=lambda it: "1.250"), 'line 2: "1.250" may be 1.25 or 1250'),
        ("Title\n\n" + sheet().replace("02 05:00,2.0", "02 05:00,many"), 'line 9: "many" is not'),
        (sheet().replace("03-04 00:00", "03-34 00:00"), 'line 50: "2026-03-34 00:00" is not'),
        (sheet(number=lambda it: str(it).replace(".", ",")), "line 2: it has more than"),
        (sheet(hours=[*HOURS, HOURS[0]]), "line 170: its time is also on line 2"),
        (sheet(hours=HOURS[::24]), "an hour apart or less"),
        (sheet(number=lambda it: 10**9), "at most 200 million"),
        (sheet(number=lambda it: 0), "line 7: this traffic has no requests"),
        (on_its_side(30_000), '"1500", "1500"] is not a time and a number'),
    ],
    ids=range(10),
)
def test_doubtful_traffic_is_named_by_line_and_cause(tmp_path, traffic, message):
    assert message in run("plan", write(tmp_path, traffic=traffic), status=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpu_hour", "gpu_hours", "line 5: unknown field `gpu_hours`"),
        ('"2s"', "2000", "line 2: 2000 has no unit"),
        ("= 95", "= 0.95", "line 3: 0.95 is not a percentile"),
        ('unit = "requests"', "", "needs the `unit`"),
        ('weights = "10GB"', "", "replica.weights is missing"),
    ],
)
def test_a_bad_plan_is_named_by_line_and_cause(tmp_path, old, new, message):
    assert message in run("plan", write(tmp_path, PLAN.replace(old, new)), status=2)


def serving_run(completed, duration, ttft_ms, tpot_ms):
    """The keys that a plan reads of `vllm bench serve --save-result`."""
    run = {"completed": completed, "duration": duration, "burstiness": float("inf")}
    run |= {"total_input_tokens": completed * 1000, "total_output_tokens": completed * 101}
    return json.dumps(run | {"mean_ttft_ms": ttft_ms, "mean_tpot_ms": tpot_ms})


def test_measurements_and_a_trace_feed_the_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("REWARM_DISK", "64MiB")
    save_file({"w": np.ones(1 << 18, np.float32)}, tmp_path / "model.safetensors")
    lines = [
        {"timestamp": it * 60_000, "input_length": 1024, "output_length": 9, "hash_ids": [0, it]}
        for it in range(1, 11)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--dir", tmp_path / "store", "--rounds", 1]
    found = {
        "load": report("bench", "load", tmp_path / "model.safetensors", *flags),
        "kv": report("bench", "kv", "--only=disk", "--size=1MiB", "--block=256KiB", *flags),
        "replay": report("replay", trace),
    }
    for name, result in found.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    runs = [serving_run(10, 11, 100, 10), serving_run(400, 105, 900, 20)]
    (tmp_path / "serve.json").write_text("\n".join(runs))
    text = PLAN[: PLAN.index("csv")] + (
        'trace = "trace.jsonl"\n[wake]\nengine_start = "30s"\nkeeps_disks = true\n'
        '[cache]\nkv_per_token = "1KB"\ngpu_size = "0"\nstore_size = "1GB"\n'
        '[measurements]\nfiles = ["load.json", "kv.json", "replay.json", "serve.json"]'
    )
    plan = report("plan", write(tmp_path, text))
    measured = {it["name"]: it["value"] for it in plan["inputs"] if it["basis"] == "measured"}
    assert {"wake.source_rate", "wake.remote_rate", "cache.restore_rate"} < measured.keys()
    expected = {
        "traffic": "10080 requests in 7 days",
        "replica.prefill_tokens_per_second": "10000",
        "replica.time_per_output_token": "20 ms",
        "replica.concurrency": "8",
        "cache.gpu_hit_rate": "0%",
        "cache.store_hit_rate": "45%",
    }
    assert {name: measured[name] for name in expected} == expected
    later = by_name(found["load"]["contests"][1]["sides"])["rewarm from disk"]["rate"]["median"]
    assert plan["wakes"][1]["weights_seconds"] == pytest.approx((1 << 20) / later / 1e9)


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name = '</title><script>alert("x")</script> & "'
    text = PLAN.replace("[prices]", f"[prices]\ncurrency = {json.dumps(name)}")
    path = write(tmp_path, f"title = {json.dumps(name)}\n{text}")
    run("plan", path, "--html", tmp_path / "plan.html")
    page, parser, tags, texts = (tmp_path / "plan.html").read_text(), HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert name in texts
    assert "script" not in tags
    assert tags.count("svg") == 2
    assert not re.search(r"href=|src=|url\(|NaN", page)
