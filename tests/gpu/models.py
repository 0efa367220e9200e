"""Write each model once, for torch and for a program, with nothing but torch and NumPy."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from market.compute.program.building import functions, layers, products
from market.compute.program.building.builder import Builder
from market.compute.program.building.convolutions import Window, convolve
from market.compute.program.building.gradients import gradients
from market.compute.program.building.indexing import select_rows
from market.compute.program.building.randomness import SEED, dropout
from market.compute.program.building.tensor import constant, finish, placeholder
from market.compute.program.checker import check

LR, MOMENTUM = 0.05, 0.9

TORCH = SimpleNamespace(
    linear=functional.linear,
    gelu=functional.gelu,
    relu=functional.relu,
    dropout=functional.dropout,
    look_up=lambda table, ids: functional.embedding(ids, table),
    layer_norm=lambda x, scale: functional.layer_norm(x, scale.shape, scale),
    batch_norm=lambda x, scale: functional.batch_norm(x, None, None, scale, training=True),
    attend=lambda *each: functional.scaled_dot_product_attention(*each, is_causal=True),
    convolve=lambda x, weight, step: functional.conv2d(x, weight, None, step, 1),
    pool=lambda x: x.mean((2, 3)),
    loss=lambda scores, y: functional.cross_entropy(scores.flatten(0, -2), y.flatten()),
)
EXACT = SimpleNamespace(
    linear=products.linear,
    gelu=functions.gelu,
    relu=functions.relu,
    dropout=dropout,
    look_up=lambda table, ids: select_rows(table, 0, ids),
    layer_norm=lambda x, scale: layers.standardize(x, -1, 1e-5).result * scale,
    batch_norm=lambda x, scale: (
        layers.standardize(x, (0, 2, 3), 1e-5).result * scale[:, None, None]
    ),
    attend=lambda q, k, v: layers.attention(
        q, k, v, layers.causal_mask(q.builder, *[q.shape[2]] * 2)
    ),
    convolve=lambda x, w, step: convolve(x, w, Window((3, 3), (step,) * 2, ((1, 1),) * 2, (1, 1))),
    pool=lambda x: x.mean((2, 3))[:, :, 0, 0],
    loss=lambda scores, y: layers.cross_entropy(scores, y).mean().reshape(()),
)


def noise(shape, seed):
    """Return floats in [-1, 1) that are the same on every machine and with every NumPy."""
    words = np.random.PCG64(seed).random_raw(math.prod(shape)).reshape(shape)
    return ((words >> 40) / 2**23 - 1).astype(np.float32)


class Model:
    def __init__(self, shapes):
        self.weights = {
            name: noise(shape, seed) / np.float32(math.sqrt(math.prod(shape[1:])))
            if len(shape) > 1
            else np.ones(shape, np.float32)
            for seed, (name, shape) in enumerate(shapes.items())
        }


class Transformer(Model):
    """It learns to count in threes."""

    def __init__(self, width, depth, rows, length, rate=0.0):
        self.size, self.depth, self.rate = (rows, length + 1), depth, rate
        shapes = {"tokens": (256, width), "last": (width,), "head": (256, width)}
        for n in range(depth):
            shapes |= {f"{n}.{name}": (width,) for name in ("first", "second")}
            shapes |= {f"{n}.{name}": (width, width) for name in "qkvo"}
            shapes |= {f"{n}.up": (4 * width, width), f"{n}.down": (width, 4 * width)}
        super().__init__(shapes)

    def batch(self, step):
        starts = (noise((self.size[0], 1), step) * 128).astype(np.int64)
        return {"x": (starts + 3 * np.arange(self.size[1])) % 256}

    def loss(self, on, w, batch):
        x = on.look_up(w["tokens"], batch["x"][:, :-1])
        heads = (*x.shape[:2], -1, min(64, x.shape[2] // 4))
        for n in range(self.depth):
            y = on.layer_norm(x, w[f"{n}.first"])
            each = (on.linear(y, w[f"{n}.{k}"]).reshape(heads).permute((0, 2, 1, 3)) for k in "qkv")
            x = x + on.linear(on.attend(*each).permute((0, 2, 1, 3)).reshape(x.shape), w[f"{n}.o"])
            y = on.gelu(on.linear(on.layer_norm(x, w[f"{n}.second"]), w[f"{n}.up"]))
            x = x + on.dropout(on.linear(y, w[f"{n}.down"]), self.rate)
        return on.loss(on.linear(on.layer_norm(x, w["last"]), w["head"]), batch["x"][:, 1:])


class ResNet(Model):
    """It learns how bright an image is. With three blocks a stage, it is the size of ResNet-20."""

    def __init__(self, blocks, rows, side, rate=0.0):
        self.size, self.rate = (rows, 3, side, side), rate
        widths = [3, 16, *(width for width in (16, 32, 64) for _ in range(2 * blocks))]
        self.layers = list(itertools.pairwise(widths))
        shapes = {f"{n}": (out, into, 3, 3) for n, (into, out) in enumerate(self.layers)}
        shapes |= {f"{n}.scale": (out,) for n, (_, out) in enumerate(self.layers)}
        super().__init__(shapes | {"head": (4, 64)})

    def batch(self, step):
        y = (noise(self.size[:1], step) * 2 + 2).astype(np.int64)
        return {"x": noise(self.size, step + 1) + y[:, None, None, None].astype(np.float32), "y": y}

    def loss(self, on, w, batch):
        x = skipped = batch["x"]
        for n, (into, out) in enumerate(self.layers):
            x = on.batch_norm(on.convolve(x, w[f"{n}"], 1 + (out == 2 * into)), w[f"{n}.scale"])
            if n % 2 == 0:
                x = skipped = on.relu(x + skipped if x.shape == skipped.shape else x)
            else:
                x = on.relu(x)
        return on.loss(on.linear(on.dropout(on.pool(x), self.rate), w["head"]), batch["y"])


def step_program(model):
    """Return the program of one step of SGD with momentum."""
    builder = Builder()
    batch = {n: placeholder(builder, n, a.dtype.name, a.shape) for n, a in model.batch(0).items()}
    weights = {
        n: placeholder(builder, n, "float32", a.shape).learning() for n, a in model.weights.items()
    }
    outputs = {"loss": (loss := model.loss(EXACT, weights, batch))}
    found = gradients([(loss, constant(builder, 1.0))], list(weights.values()))
    for (name, weight), gradient in zip(weights.items(), found, strict=True):
        velocity = placeholder(builder, f"{name}'", "float32", weight.shape) * MOMENTUM + gradient
        outputs |= {name: weight - velocity * LR, f"{name}'": velocity}
    check(program := finish(outputs))
    return program


class ExactRun:
    def __init__(self, model, machine):
        self.model, self.machine, self.loaded = model, machine, machine.load(step_program(model))
        self.state = {name: machine.put(array) for name, array in model.weights.items()}
        self.state |= {f"{name}'": machine.put(array * 0) for name, array in model.weights.items()}

    def step(self, number):
        inputs = self.state | self.model.batch(number) | {SEED: np.array(number)}
        return float(self.machine.get(self.loaded(inputs, self.state)["loss"]))


class TorchRun:
    def __init__(self, model, device, dtype=torch.float32):
        self.model, self.device, self.dtype = model, torch.device(device), dtype
        self.weights = {n: self._moved(a).requires_grad_() for n, a in model.weights.items()}
        self.optimizer = torch.optim.SGD(self.weights.values(), LR, MOMENTUM)

    def step(self, number):
        batch = {name: self._moved(array) for name, array in self.model.batch(number).items()}
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.model.loss(TORCH, self.weights, batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def _moved(self, array):
        tensor = torch.tensor(array, device=self.device)
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
