"""Run the conformance vectors, a training comparison and the speed benchmark on a GPU."""

import argparse
import sys

from market.compute.program.conformance import failed_vectors
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import DeviceError
from market.compute.program.machines.torch_machine import TorchMachine
from tests.gpu.checks import DIGESTS, STEPS, loss_gap, step_seconds, trained_digest
from tests.gpu.models import Transformer

MOST_LOSS_GAP = 0.005


def main(device, width):
    is_sound = True
    for products in ("float64", "int8"):
        machine = TorchMachine(device, products, least_int8=0)
        failed = failed_vectors(machine)
        print(f"{machine.name}: {'wrong ' + ', '.join(failed) if failed else 'the vectors pass'}")
        for name, expected in DIGESTS.items():
            is_equal = trained_digest(name, machine) == expected
            print(f"  {STEPS} steps of the {name}: {'equal' if is_equal else 'NOT equal'} to a CPU")
            is_sound &= is_equal and not failed
    machine = open_machine(device)
    gap = loss_gap(machine, device)
    print(f"A miner would use {machine.name}. Its loss stays within {gap:.3%} of float32's.")
    seconds = step_seconds(machine, device, Transformer(width, 2, 8, width // 4))
    for name, own in seconds.items():
        print(
            f"Width {width}, {name}: {own * 1e3:.1f} ms; exact takes {seconds['exact'] / own:.2f}x"
        )
    return is_sound and gap < MOST_LOSS_GAP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--width", type=int, default=2048, help="of the transformer that is timed")
    given = parser.parse_args()
    try:
        sys.exit(not main(given.device, given.width))
    except DeviceError as error:
        sys.exit(f"The device cannot mine: {error}")
