"""LoRA on large frozen bases, whose weights are random and stored as bfloat16.

    python -m benchmarks.large market    # 1.1B parameters, on two miners and a stand-in for the hub
    python -m benchmarks.large task      # 7B at 8 bits: one task, and its replay in another worker

`task` needs 22 GB of disk, and 15 GB of memory to prepare the job.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil
import safetensors.torch
import torch
import transformers
import trio

from benchmarks.cluster import open_cluster
from benchmarks.memory import memory
from benchmarks.plain import load_job
from market.compute.training.plan import Training
from market.protocol.kinds import TRAINING
from market.settings.jobfile import JobFile, ModelSection
from node.blobs.store import BlobStore
from node.poster.models import prepare
from node.poster.records.prepared import Prepared
from node.worker.calls import Run, WorkerCall
from node.worker.client import open_worker
from tests.hubs import NEW

TOKENIZER = "google-t5/t5-small"
"""Any tokenizer of about 32,000 tokens will do."""
SIZES = {
    "1.1B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22},
    "7B": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
}
KEY_HEADS = {"1.1B": 4, "7B": 32}
FILE_BYTES = 4 << 30
GIB = 1 << 30


def write_model(size: str, folder: Path) -> int:
    """Write a Llama a file at a time, and return its count of parameters."""
    (tokenizer := transformers.AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(folder)
    shape = {"vocab_size": len(tokenizer), "num_key_value_heads": KEY_HEADS[size], **SIZES[size]}
    (config := transformers.LlamaConfig(**shape, dtype=torch.bfloat16)).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    # Each weight is a stretch of one draw, since drawing them all would take minutes.
    draw = (0.02 * torch.randn(2 * max(each.numel() for each in shapes.values()))).bfloat16()
    files, tensors = {}, {}
    for number, (key, shape) in enumerate(shapes.items(), start=1):
        drawn = draw[number * 1009 :][: shape.numel()].view(shape)
        tensors[key] = drawn.clone() if len(shape) > 1 else torch.ones_like(drawn)
        if number == len(shapes) or sum(each.nbytes for each in tensors.values()) > FILE_BYTES:
            name = f"model-{number}.safetensors"
            safetensors.torch.save_file(tensors, folder / name, {"format": "pt"})
            files, tensors = files | dict.fromkeys(tensors, name), {}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(each.numel() for each in shapes.values())


def job_on(name: str, scratch: Path, bits: int | None, **train: object) -> JobFile:
    job = load_job("smol", batch_size=1, **train)
    (text := scratch / "text.txt").write_text(job.data.path.read_text()[:40_000])
    (held_out := scratch / "held-out.txt").write_text(job.data.path.read_text()[-2500:])
    data = job.data.model_copy(update={"path": text, "eval": held_out})
    model = ModelSection.model_construct(huggingface=name, lora=job.model.lora, base_bits=bits)
    return job.model_copy(update={"model": model, "data": data})


def on_the_market(scratch: Path, steps: int) -> dict[str, object]:
    parameters = write_model("1.1B", scratch / NEW)
    with open_cluster(2, None, scratch, memory="6GiB", threads=1) as cluster:
        cluster.variables["HF_HUB_CACHE"] = str(scratch / "cache")
        run = cluster.submit(job_on("acme/open", scratch, None, shards=2, steps=steps))
        workers = {
            name: max(memory("VmHWM", each.pid) for each in node.children()) / GIB
            for name, node in cluster.nodes.items()
        }
    miners, curve = run.summary["miners"], run.summary["metrics"]
    return {
        "parameters": parameters,
        "state": run.summary["state"],
        "held_out": curve,
        "replayed": [sum(each[key] for each in miners) for key in ("audited", "tasks")],
        "workers_peak_gib": {name: round(peak, 2) for name, peak in workers.items()},
        "posters_peak_gib": round(run.peak_memory("poster") / GIB, 2),
        "uploaded_mb": round(run.uploaded / 1e6, 1),
        "seconds": [round(run.summary["train_seconds"]), round(run.seconds)],
    }


def prepare_large(scratch: Path) -> tuple[Prepared, int]:
    job = job_on(str(scratch / NEW), scratch, 8, steps=4)
    return prepare(job, BlobStore(scratch / "blobs").write, scratch), memory("VmHWM")


async def run_twice(prepared: Prepared, scratch: Path) -> dict[str, object]:
    store, results, peaks, seconds = BlobStore(scratch / "blobs"), [], [], []
    training = Training.decode(store.read(prepared.work))
    task = training.task(0, 0, prepared.checkpoint)
    call = WorkerCall(kind=TRAINING, work=prepared.work, action=Run(task=task, state=None))
    inputs = (prepared.work, *training.inputs, *task.inputs)
    for threads in (2, 1):
        async with open_worker(scratch / "worker", memory=12 * GIB, threads=threads) as worker:
            start = time.perf_counter()
            results.append((await worker.call(call, store, inputs, 3600)).computed)
            seconds.append(round(time.perf_counter() - start))
            children = [
                each for each in psutil.Process().children() if "node.worker" in each.cmdline()
            ]
            peaks.append(round(memory("VmHWM", children[0].pid) / GIB, 2))
    assert results[0] == results[1], "the replay gave another result"
    size = sum(store.path(each.digest).stat().st_size for each in training.frozen)
    return {"steps": task.units, "frozen_gb": size / 1e9, "peak_gib": peaks, "seconds": seconds}


def one_task(scratch: Path, size: str) -> dict[str, object]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        parameters, start = pool.apply(write_model, (size, scratch / NEW)), time.perf_counter()
        prepared, peak = pool.apply(prepare_large, (scratch,))
    preparing = {"seconds": round(time.perf_counter() - start), "peak_gib": round(peak / GIB, 1)}
    return {"parameters": parameters, "preparing": preparing} | trio.run(
        run_twice, prepared, scratch
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["market", "task"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--size", choices=SIZES, default="7B", help="for `task`")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if given.what == "market":
            print(json.dumps(on_the_market(Path(name), given.steps)))
        else:
            print(json.dumps(one_task(Path(name), given.size)))


if __name__ == "__main__":
    main()
