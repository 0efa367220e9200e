"""Train a folder's jobs as a miner does, and print a digest of each one's result.

python -m tests.everywhere.training FOLDER STEPS MACHINE THREADS
"""

import json
import sys
from pathlib import Path
from unittest import mock

from market.base.blobs import digest_of
from market.compute.program.devices import open_machine
from market.compute.training import trainer as trainers
from market.compute.training.checkpoint import merge
from market.compute.training.plan import merge_step


def machine_named(name):
    if name in ("int8", "float64"):
        from market.compute.program.machines.torch_machine import TorchMachine

        return TorchMachine("cpu", name, least_int8=0)
    return open_machine(name)


def digests(folder, steps, runner_for):
    """`runner_for(work, blobs)` gives a function that runs a task, as `Trainer.run` does."""
    blobs, found = {path.name: path.read_bytes() for path in folder.glob("0x*")}, {}
    for name, (work, checkpoint) in json.loads((folder / "jobs.json").read_text()).items():
        training, run, state = trainers.Training.decode(blobs[work]), runner_for(work, blobs), None
        for index, scheduled in enumerate(training.rounds):
            if taken := scheduled[: max(steps - scheduled.start, 0)]:
                update, state, secret = run(training.task(index, 0, checkpoint, steps=taken), state)
                blobs[digest_of(update)] = update
                step = merge_step(index, [digest_of(update)], [len(taken)])
                merged = merge(training, blobs[checkpoint], step, blobs.__getitem__)[1]
                blobs[checkpoint := digest_of(merged)] = merged
        found[name] = digest_of(blobs[checkpoint] + update + state + secret)[2:14]
    return found


def digests_on(folder, steps, name, threads):
    machine = machine_named(name)
    with mock.patch.object(trainers, "open_machine", return_value=machine):
        earlier, machine.threads = machine.threads, threads
        try:
            return digests(
                folder,
                steps,
                lambda work, blobs: trainers.Trainer(blobs[work], blobs.__getitem__, name).run,
            )
        finally:
            machine.threads = earlier


if __name__ == "__main__":
    folder, steps, name, threads = sys.argv[1:]
    print(json.dumps(digests_on(Path(folder), int(steps), name, int(threads))))
