"""Size a built-in model from the data, and write the source that rebuilds it."""

import ast
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from market.base.errors import InputError
from market.compute.training.columns import INPUT, LABEL, MASK, TOKENS
from market.settings.jobfile import Builtin
from node.poster.models.architectures import gpt, layers, resnet, small
from node.poster.models.dataset import Dataset
from node.poster.models.model import Loss

SMALLEST_FLAT_IMAGE = 64
BYTES = 256

_RESNET_CLASSES = (layers.Rescale, layers.AsImage, resnet.ResidualBlock, resnet.ResNet)
_BUILDERS: dict[Builtin, tuple[Callable[..., nn.Module], tuple[Any, ...]]] = {
    "mlp": (small.mlp, (layers.Rescale,)),
    "cnn": (small.cnn, (layers.Rescale, layers.AsImage)),
    "resnet20": (resnet.resnet20, _RESNET_CLASSES),
    "resnet50": (resnet.resnet50, _RESNET_CLASSES),
    "gpt": (gpt.gpt, (gpt.Layer, gpt.GPT)),
}
"""Each model has a function that builds it, and the classes that the function uses."""

_SOURCE = '''"""What model.safetensors loads into. preprocessing.json describes its input."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


{definitions}

def build() -> nn.Module:
    return {name}({arguments})
'''


def build_builtin(name: Builtin, dataset: Dataset, loss: Loss) -> tuple[nn.Module, str]:
    """Return the module, and the text of a `model.py` that builds it."""
    builder, classes = _BUILDERS[name]
    sizes = _text_sizes(dataset) if name == "gpt" else _sizes(name, dataset, loss)
    module = builder(**sizes)
    for layer in module.children():
        if isinstance(layer, layers.Rescale):
            mean, std = dataset.mean_and_std(LABEL, each=True)
            layer.mean.copy_(torch.tensor(mean).reshape(-1))
            layer.std.copy_(torch.tensor(std).reshape(-1))
    return module, _SOURCE.format(
        definitions="\n\n".join(map(inspect.getsource, (*classes, builder))),
        name=name,
        arguments=", ".join(f"{key}={value}" for key, value in sizes.items()),
    )


def rebuild_builtin(source: str) -> nn.Module | None:
    """Return the module of a `model.py` that was written here, without running it, or else None.

    The module has no weights yet, so the sizes that a stranger states take no memory.
    """
    if not source.startswith(_SOURCE.partition("\n")[0]):
        return None
    try:
        last = source.rstrip().rpartition("\n")[2].strip().removeprefix("return ")
        call: Any = ast.parse(last, mode="eval").body
        sizes = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        with torch.device("meta"):
            return _BUILDERS[call.func.id][0](**sizes)
    except (
        SyntaxError,
        ValueError,
        AttributeError,
        LookupError,
        TypeError,
        RuntimeError,
        MemoryError,
    ):
        return None


def _text_sizes(dataset: Dataset) -> dict[str, object]:
    if TOKENS not in dataset.sample:
        raise InputError(
            "The built-in gpt learns to continue text. Give it a text file, or a table with "
            "[data] text and no label."
        )
    return {"vocabulary": BYTES, "context": dataset.sample[TOKENS].shape[1] - 1}


def _sizes(name: Builtin, dataset: Dataset, loss: Loss) -> dict[str, object]:
    sample = dataset.sample
    if TOKENS in sample or MASK in sample:
        raise InputError(
            f'The built-in {name} cannot read text. Use "gpt" to continue it, or a huggingface '
            "model to classify it."
        )
    if sample.keys() != {INPUT, LABEL}:
        raise InputError(f"The built-in {name} takes one input, x. For several, write a factory.")
    shape, label_shape = sample[INPUT].shape[1:], sample[LABEL].shape[1:]
    is_square = len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0] >= SMALLEST_FLAT_IMAGE
    if not shape or (name != "mlp" and not (is_square or len(shape) in (2, 3))):
        raise InputError(
            f"The built-in {name} cannot take examples of shape {shape}. A cnn takes images and "
            "an mlp takes rows of features; for anything else, write a factory."
        )
    has_classes = dataset.is_categorical and loss != "bce"
    if dataset.is_categorical and dataset.classes < 2:
        raise InputError("Every row has the same label. Check [data] label.")
    return {
        "shape": shape,
        "outputs": dataset.classes if has_classes else math.prod(label_shape),
        "rescale": not dataset.is_categorical and loss != "bce",
    }
