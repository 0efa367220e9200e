"""Run the operators' cases with seeded changes that no traced module would make.

    python -m tests.worker.mutations PROFILE FIRST_SEED COUNT [OPERATOR...]

A change may be refused. If it is not, it must give the same bits whatever lies in the memory around
its tensors, and must leave that memory alone. Each that does otherwise, or crashes, prints a line.
"""

import ctypes
import json
import math
import os
import random
import resource
import signal
import sys
import warnings
from dataclasses import dataclass, replace
from multiprocessing import RawArray

import numpy as np
import psutil
import torch

from market.base.errors import TaskError
from market.compute.program.graph import Node, Symbol, Value
from market.compute.program.interpreter import _bind, _look_up, torch_errors
from market.compute.program.operators import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, WINDOW_POOLS
from node.worker.arithmetic import fix_arithmetic
from tests.worker.fingerprints import CPU, digest
from tests.worker.operator_cases import CASES, Numbers

MARGIN_BYTES = 1 << 14
MEMORY = 1 << 30
SECONDS = 2
LARGEST_RESULT = 1 << 20
M_PERTURB = -6
DTYPES = ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
EDGES = (2**31 - 1, 2**31, 2**32, 2**32 + 1, -(2**31), 2**62, 2**63 - 1, -(2**63))
INFINITIES = Symbol(symbol="inf"), Symbol(symbol="-inf")
LAYOUTS = ("reversed", "repeated", "spread", "channels last")
LOSSES = {
    "squares": lambda result: (result * result).sum(),
    "sum": torch.sum,
    "turned": lambda result: result.transpose(0, -1).contiguous().square().sum(),
}
"""Each hands the backward pass a gradient in another layout."""
WINDOWS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | WINDOW_POOLS
OUTCOMES = ("refused", "repeated", "too costly")


@dataclass(frozen=True)
class Odd(Numbers):
    layout: str = "plain"
    planted: float | None = None
    """This value takes the place of every other one, or of all if the tensor is small."""
    is_alias: bool = False
    """It is the same tensor as an earlier argument of its shape, if there is one."""


def arguments_of(operator, given):
    """Name a case's arguments, and add the defaults of the rest so that they can change too."""
    name, overload = operator.split(".")
    schema = getattr(getattr(torch.ops.aten, name), overload)._schema
    found = {each.name: each.default_value for each in schema.arguments[len(given) :]}
    named = dict(zip((each.name for each in schema.arguments), given, strict=False)) | found
    kinds = {each.name: str(each.real_type) for each in schema.arguments}
    if "memory_format" in found:
        named["memory_format"] = None
        if found["memory_format"] is not None:
            del named["memory_format"]
    return everywhere(named, lambda numbers: Odd(**vars(numbers))), kinds


def everywhere(argument, change):
    if isinstance(argument, dict):
        return {key: everywhere(each, change) for key, each in argument.items()}
    if isinstance(argument, list):
        return [everywhere(each, change) for each in argument]
    return change(argument) if isinstance(argument, Numbers) else argument


def other_size(size, draw):
    return draw.choice([0, 1, 1, 2, max(0, size - 1), size + 1, size // 2, 2 * size, 64])


def other_shape(shape, draw):
    sizes, axis = list(shape), draw.randrange(len(shape) + 1)
    match draw.randrange(8):
        case 0:
            sizes.insert(axis, draw.choice([0, 1, 2]))
        case 1:
            del sizes[axis - 1 : axis]
        case 2:
            draw.shuffle(sizes)
        case 3:
            sizes = draw.choice([[], [0], [1], [math.prod(sizes)]])
        case _ if sizes:
            sizes[axis - 1] = other_size(sizes[axis - 1], draw)
    return tuple(sizes)


def other_tensor(numbers, draw):
    match draw.randrange(9):
        case 0:
            return replace(numbers, dtype=draw.choice(DTYPES))
        case 1:
            return replace(numbers, layout=draw.choice(LAYOUTS))
        case 2:
            odd = (math.nan, math.inf, -math.inf, -1, 0, -100, numbers.high, 1e9, -1e30, *EDGES)
            return replace(numbers, planted=draw.choice(odd))
        case 3:
            changes = {"has_gradient": not numbers.has_gradient}, {"is_alias": True}
            return draw.choice([None, -1, 0.5, *(replace(numbers, **each) for each in changes)])
    return replace(numbers, shape=other_shape(numbers.shape, draw))


def other_argument(argument, kind, draw):
    if isinstance(argument, Numbers):
        return other_tensor(argument, draw)
    if isinstance(argument, list):
        spot = draw.randrange(len(argument) + 1)
        match draw.randrange(8) if argument else 0:
            case 0:
                return [*argument, *(argument[-1:] or [draw.choice([0, 1, 2])])]
            case 1:
                return draw.choice([argument[:-1], argument[1:], [], argument * 2])
            case 2:
                return [other_argument(argument[0], kind, draw)] * len(argument)
        changed = list(argument)
        changed[spot - 1] = other_argument(changed[spot - 1], kind, draw)
        return changed
    if "Tensor" in kind and "List" not in kind:
        return Odd(other_shape((4,), draw))
    if "ScalarType" in kind:
        return Symbol(symbol=draw.choice(DTYPES))
    if "MemoryFormat" in kind:
        return Symbol(symbol=draw.choice(["channels_last", "contiguous_format"]))
    if "bool" in kind:
        return not argument
    if "List" in kind and argument is None:
        return [other_argument(1, kind, draw)] * draw.randint(1, 3)
    if "str" in kind:
        return draw.choice(["", "same", "valid", "constant", "trunc", "amin", "ii", "...j,j"])
    if "float" in kind or ("number" in kind and draw.random() < 0.5):
        return draw.choice([0.0, -1.0, 0.4, 1.0, 2.5, 1e-30, 1e30, *INFINITIES])
    size = argument if isinstance(argument, int) else 1
    return draw.choice(EDGES if draw.random() < 0.3 else [-1, -2, 3, -size, other_size(size, draw)])


def mutate(arguments, kinds, draw):
    """Change one argument, or all tensors alike, which gets past the checks that they agree."""
    tensors = []
    everywhere(arguments, tensors.append)
    sizes = [size for each in tensors for size in each.shape]
    match draw.randrange(11):
        case 0 | 1 if sizes:
            old = draw.choice(sizes)
            new, share = other_size(old, draw), draw.choice([0.6, 1])

            def resize(each):
                shape = tuple(new if size == old else size for size in each.shape)
                return replace(each, shape=shape) if draw.random() < share else each

            return everywhere(arguments, resize)
        case 2:
            dtype = draw.choice(DTYPES)
            return everywhere(arguments, lambda each: replace(each, dtype=each.dtype or dtype))
        case 3:
            change = draw.choice([{"has_gradient": False}, {"layout": draw.choice(LAYOUTS)}])
            return everywhere(arguments, lambda each: replace(each, **change))
        case 4:
            layouts = ("plain", "plain", *LAYOUTS)
            return everywhere(arguments, lambda each: replace(each, layout=draw.choice(layouts)))
    weights = [1 + ("Tensor" in kinds[key]) for key in arguments]
    (key,) = draw.choices(list(arguments), weights)
    return arguments | {key: other_argument(arguments[key], kinds[key], draw)}


def other_window(arguments, draw):
    """Change a sliding window's whole geometry, over an input that may be smaller than it."""
    key = "input" if "input" in arguments else "self"
    axes = len(arguments[key].shape) - 2

    def each(*choices):
        return [draw.choice(choices) for _ in range(axes)]

    def with_sizes(numbers, sizes):
        return replace(numbers, shape=(*numbers.shape[:2], *sizes))

    kernel = each(1, 2, 2, 3, 5)
    changes = {
        key: with_sizes(arguments[key], each(1, 2, 3, 8)),
        "kernel_size": kernel,
        "stride": each(1, 1, 2, 3, 7),
        "padding": each(0, 1, 1, 2, 5) if "weight" in arguments else [n // 2 for n in kernel],
        "dilation": each(1, 2, 3, 9),
        "ceil_mode": draw.random() < 0.5,
    }
    if "weight" in arguments:
        changes["weight"] = with_sizes(arguments["weight"], kernel)
    if arguments["padding"] == "same":
        del changes["padding"], changes["stride"]
    return {name: changes.get(name, argument) for name, argument in arguments.items()}


def mutant(seed, cases):
    draw = random.Random(seed)
    operator, given = draw.choices(cases, [len(given) ** 2 for _, given in cases])[0]
    arguments, kinds = arguments_of(operator, given)
    changes = draw.choice([1, 1, 2, 2, 3, 4])
    if operator in WINDOWS and draw.random() < 0.5:
        arguments, changes = other_window(arguments, draw), changes // 3
    for _ in range(changes):
        arguments = mutate(arguments, kinds, draw)
    return operator, arguments, draw.random() < 0.3, draw.choice(list(LOSSES))


class Arena:
    """This makes tensors that have a margin of one byte's copies on each side."""

    def __init__(self, byte):
        self.byte, self.leaves, self.values, self._margins = byte, [], [], []
        self._generator = np.random.default_rng(0)

    def refer(self, argument):
        if isinstance(argument, list):
            return tuple(map(self.refer, argument))
        if not isinstance(argument, Odd):
            return argument
        for number, earlier in enumerate(self.values * argument.is_alias):
            if earlier.shape == argument.shape:
                return Value(value=number)
        values = np.array(self._generator.uniform(argument.low, argument.high, argument.shape))
        if argument.planted is not None:
            values.reshape(-1)[:: 1 + (values.size > 8)] = argument.planted
        leaf = torch.tensor(values).to(getattr(torch, argument.dtype or "float32"))
        self.leaves.append(leaf.requires_grad_(argument.has_gradient and leaf.is_floating_point()))
        self.values.append(self._lay_out(leaf, argument.layout))
        return Value(value=len(self.values) - 1)

    @property
    def is_untouched(self):
        return all((margin == self.byte).all() for margin in self._margins)

    def _lay_out(self, leaf, layout):
        axes = list(range(leaf.ndim))
        if layout == "repeated" and axes:
            return self._place(leaf[..., :1]).expand(leaf.shape)
        if layout == "spread":
            return self._place(torch.stack([leaf, leaf], -1))[..., 0]
        orders = {"reversed": axes[::-1], "channels last": axes[:1] + axes[2:] + axes[1:2]}
        order = orders.get(layout, axes)
        return self._place(leaf.permute(order)).permute([order.index(axis) for axis in axes])

    def _place(self, tensor):
        whole = torch.full((2 * MARGIN_BYTES + tensor.nbytes,), self.byte, dtype=torch.uint8)
        self._margins += [whole[:MARGIN_BYTES].numpy(), whole[-MARGIN_BYTES:].numpy()]
        inner = whole[MARGIN_BYTES:-MARGIN_BYTES].view(tensor.dtype).view(tensor.shape)
        return inner.detach().copy_(tensor)


def run(operator, arguments, is_turned, loss, byte):
    """Return the digest of the results and gradients, or None if the call is refused."""
    ctypes.CDLL(None).mallopt(M_PERTURB, byte)
    arena = Arena(byte)
    torch.default_generator.manual_seed(0)
    try:
        with torch_errors("the call"):
            named = {key: arena.refer(argument) for key, argument in arguments.items()}
            call = _bind(Node(operator=operator, arguments=named, shapes=((),)), CPU, is_turned)
            variables = {key: _look_up(each, arena.values) for key, each in call.variables.items()}
            returned = call.function(**call.constants, **variables)
            results = [returned] if torch.is_tensor(returned) else list(returned)
            if sum(result.numel() for result in results) > LARGEST_RESULT:
                raise MemoryError
            found = digest([*results, *arena.values])
            if losses := [LOSSES[loss](result) for result in results if result.requires_grad]:
                sources = [leaf for leaf in arena.leaves if leaf.requires_grad]
                gradients = torch.autograd.grad(sum(losses), sources, materialize_grads=True)
                found += digest([gradient.to_dense() for gradient in gradients])
    except TaskError:
        found = None
    assert arena.is_untouched, "it wrote outside its tensors"
    return found


def judge(*call):
    try:
        first = run(*call, 0x3C)
        assert first is None or first == run(*call, 0xC1), "its result depends on stray memory"
    except MemoryError:
        return "too costly"
    return "refused" if first is None else "repeated"


def report(seed, fault, cases):
    print(json.dumps({"seed": seed, "fault": fault, "call": repr(mutant(seed, cases))}), flush=True)


def try_seeds(seeds, cases, progress):
    """This may crash, so `progress` holds the seed in hand, and then the outcomes' counts."""
    mapped = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:
        progress[0] = seed
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            progress[1 + OUTCOMES.index(judge(*mutant(seed, cases)))] += 1
        except Exception as error:  # noqa: BLE001 - any other error would end a worker
            report(seed, repr(error), cases)
    os._exit(0)


def main():
    profile, first, count, *operators = sys.argv[1:]
    warnings.simplefilter("ignore")
    fix_arithmetic("cpu", profile)
    cases = [case for case in CASES if not operators or case[0].split(".")[0] in operators]
    seeds, progress = range(int(first), int(first) + int(count)), RawArray("q", 1 + len(OUTCOMES))
    while seeds:
        if not (child := os.fork()):
            try_seeds(seeds, cases, progress)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGPROF:
            progress[1 + OUTCOMES.index("too costly")] += 1
        elif code:
            report(progress[0], f"it died with {code}", cases)
        seeds = range(progress[0] + 1, seeds.stop)
    print(json.dumps(dict(zip(OUTCOMES, progress[1:], strict=True))))


if __name__ == "__main__":
    main()
