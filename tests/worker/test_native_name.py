"""The native class's name differs wherever the libraries could choose other kernels."""

import os

import pytest
import torch
import trio

from market.protocol.wire import Classes
from node.worker import processor
from node.worker.arithmetic import _hardware
from node.worker.client import open_worker

ZEN_3 = {"family": 25, "model": 1, "l2": "512K", "l3": "32768K", "sharing": "ff"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that fakes a machine with the given cores, and names its class."""

    def describe(*cores, **abilities):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        facts = []
        for number, changes in enumerate(cores):
            core = ZEN_3 | changes
            facts.append(
                f"processor\t: {number}\nvendor_id\t: AuthenticAMD\n"
                f"cpu family\t: {core['family']}\n"
                f"model\t\t: {core['model']}\nmodel name\t: {core.get('brand')}\n"
            )
            for level, sharing in ((2, "1"), (3, core["sharing"])):
                (cache := folder / f"cpu{number}/cache/index{level}").mkdir(parents=True)
                (cache / "size").write_text(core[f"l{level}"])
                (cache / "shared_cpu_map").write_text(sharing)
        (folder / "cpuinfo").write_text("\n".join(facts))
        monkeypatch.setattr(processor, "_FACTS", folder / "cpuinfo")
        monkeypatch.setattr(processor, "_CORES", folder)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(len(cores))))
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True} | abilities)
        return _hardware("cpu")

    return describe


def test_models_caches_and_instructions_each_give_another_class(machine):
    others = [
        {"family": 23, "model": 1},
        {"family": 23, "model": 49},
        {"model": 17},
        {"family": 26, "model": 2},
        {"l2": "1024K"},
        {"l3": "98304K"},
        {"sharing": "00000000,0000000f"},
    ]
    names = [machine({}), machine({}, avx512_bf16=True), *map(machine, others)]
    assert len(set(names)) == len(names)


def test_a_brand_or_a_count_of_cores_does_not_split_a_class(machine):
    larger = {"brand": "EPYC 7763", "sharing": "ff00"}
    assert machine({}) == machine(larger, larger, cpu_name="EPYC 7763", num_physical_cores=64)


def test_a_worker_keeps_to_one_kind_of_core(machine, monkeypatch):
    kept = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: kept.append(cores))
    for cores in ([{}, {}], [{}, {"l3": "98304K"}, {}, {"model": 2}]):
        machine(*cores)
        processor.keep_to_one_kind_of_core()
    assert kept == [{0, 2}]


@pytest.mark.slow
async def test_a_sandboxed_worker_names_this_machines_model_and_caches(tmp_path):
    async with open_worker(tmp_path / "worker") as worker:
        name = (await worker.ready()).arithmetic
    lines = (await trio.Path("/proc/cpuinfo").read_text()).splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    assert f"{facts['vendor_id']} {facts['cpu family']} {facts['model']} " in name
    assert name.endswith(_hardware("cpu"))
    assert Classes(names=(f"{name}, in parts",), kinds=(), memory=0)
