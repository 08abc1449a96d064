"""Which tensors vLLM's `rewarm` loader reads, and from where. These start no engine."""

import gc
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ResolvedRevision
from safetensors.torch import save_file
from vllm.config import LoadConfig

import rewarm
from rewarm.vllm import pages
from rewarm.vllm.loader import RewarmLoader

sys.path.append(str(Path(__file__).parents[1] / "weights"))
from fake_hub import serving


def save(folder, value):
    folder.mkdir()
    tensors = {name: torch.tensor(value) for name in ("used", "spare")}
    save_file(tensors, folder / "model.safetensors")
    return folder


def load(name, store_dir, revision=None, model=None, **extra):
    extra |= {"dir": str(store_dir), "dram": 0}
    loader = RewarmLoader(LoadConfig(load_format="rewarm", model_loader_extra_config=extra))
    config = SimpleNamespace(model=str(name), revision=revision)
    tensors = loader.get_all_weights(config, model or torch.nn.Module())
    return {name: tensor.item() for name, tensor in tensors}


def test_the_weights_are_of_the_commit_that_the_config_came_from(tmp_path, store_dir, monkeypatch):
    with serving(save(tmp_path / "old", 1), monkeypatch, tmp_path) as hub:
        revision = ResolvedRevision(hub.main, "main")
        hub.publish(save(tmp_path / "new", 2))
        assert load("org/model", store_dir, revision)["used"] == 1
        assert load("org/model", store_dir, "main")["used"] == 2


def test_the_source_replaces_only_the_folder_that_stands_for_it(tmp_path, store_dir):
    source, drafter = save(tmp_path / "source", 1), save(tmp_path / "drafter", 2)
    named = {"source": str(source), "source_of": str(tmp_path / "config")}
    assert load(tmp_path / "config", store_dir, **named)["used"] == 1
    assert load(drafter, store_dir, **named)["used"] == 2


def test_offline_a_cached_model_loads_by_the_folder_that_vllm_names(
    tmp_path, store_dir, monkeypatch
):
    with serving(save(tmp_path / "model", 1), monkeypatch, tmp_path) as hub:
        load("org/model", store_dir)
    (snapshot := tmp_path / "hf/hub/models--org--model/snapshots" / hub.main).mkdir(parents=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load(snapshot, store_dir)["used"] == 1


def test_a_reload_lets_go_of_the_weights_before_it(tmp_path, store_dir):
    model, files = torch.nn.Module(), [save(tmp_path / name, 1) for name in ("old", "new")]
    for folder in files:
        load(folder, store_dir, model=model)
    gc.collect()
    opened = {path.resolve().parent for path in Path("/proc/self/fd").iterdir()}
    assert [folder in opened for folder in files] == [False, True]


def test_a_model_that_picks_its_own_files_is_refused_in_a_bucket(tmp_path, store_dir):
    model = torch.nn.Module()
    model.allow_patterns_overrides = ["other.pt"]
    with pytest.raises(rewarm.InvalidArgument, match="picks its own files: copy"):
        load("config", store_dir, model=model, source=str(tmp_path), source_of="config")


def test_a_source_that_vllm_cannot_read_loads_without_the_store(tmp_path, log):
    (tmp_path / "file").touch()
    named = {"source": str(save(tmp_path / "source", 1)), "source_of": "config"}
    assert load("config", tmp_path / "file" / "store", **named) == {"used": 1, "spare": 1}
    assert "again with no cache" in log.text


def test_tensors_that_the_model_calls_unused_are_not_read(tmp_path, store_dir, log):
    log.set_level("INFO", "vllm.rewarm")
    model = torch.nn.Module()
    model.is_unused_checkpoint_weight = lambda name: name == "spare"
    assert load(save(tmp_path / "source", 1), store_dir, model=model) == {"used": 1}
    assert "rewarm read 1 of 2 tensors" in log.text


def test_parameters_on_the_host_ask_for_huge_pages(tmp_path, store_dir):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no transparent huge pages")
    model = torch.nn.ParameterList([torch.empty(16 << 20), torch.empty(0), torch.empty(3)])
    model.append(torch.empty(16 << 20, device="meta"))
    load(save(tmp_path / "source", 1), store_dir, model=model)
    assert "hg" in flags_of_mapping(model[0].data_ptr() + model[0].nbytes // 2)


def test_faulting_in_parameters_changes_none_of_their_bytes():
    model = torch.nn.ParameterList([torch.empty(16 << 20), torch.full([4 << 20], -1.5)])
    with pages.filling(model), torch.no_grad():
        model[0].fill_(0.1)
    assert (model[0] == 0.1).all() and (model[1] == -1.5).all()


def test_few_cores_copy_on_one_thread_though_vllm_has_fixed_the_count(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    before = torch.get_num_threads()
    try:
        torch._C.set_num_threads(2)
        with pages.filling(torch.nn.Module()):
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 2
    finally:
        torch._C.set_num_threads(before)


def flags_of_mapping(address):
    is_inside = False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            is_inside = start <= address < end
        elif first == "VmFlags:" and is_inside:
            return rest
