"""A stored graph of version 1 becomes functional, and computes what its calls did."""

import json

import torch
from torch.nn import functional as F

from node.poster.models.graph import Graph
from node.poster.models.upgrading import upgraded
from tests.poster.lowering.comparing import compare


def call(operator, shape, grad=True, **arguments):
    return {"operator": operator, "arguments": arguments, "shapes": [shape], "grad": grad}


def test_writes_of_an_old_graph_become_pure_calls():
    shapes = {"x": [4, 3], "weight": [3], "mean": [3], "variance": [3], "level": [3]}
    specs = [{"name": name, "dtype": "float32", "shape": shape} for name, shape in shapes.items()]
    x, weight, mean, variance, level, normed, row, *_, loss = ({"value": n} for n in range(11))
    tensors = {"weight": weight, "bias": None, "running_mean": mean, "running_var": variance}
    settings = {"training": True, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": False}
    nodes = [
        call("batch_norm.default", [4, 3], input=x, **tensors, **settings),
        call("select.int", [3], self=normed, dim=0, index=1),
        call("relu_.default", [3], self=row),
        call("add_.Tensor", [3], grad=False, self=level, other=row),
        call("to.dtype", [4, 3], self=normed, dtype={"symbol": "float32"}),
        call("sum.default", [], self=normed),
    ]
    old = {"version": 1, "batch": specs[:1], "tensors": specs[1:], "nodes": nodes, "loss": loss}
    graph = upgraded(Graph.decode(json.dumps(old)))
    assert graph.written.keys() == {"mean", "variance", "level"}
    assert upgraded(graph) == Graph.decode(graph.encode()) == graph

    torch.manual_seed(0)
    given = {name: torch.rand(shape) for name, shape in shapes.items()}
    given["weight"].requires_grad_()

    def run_eagerly():
        y = F.batch_norm(given["x"], given["mean"], given["variance"], given["weight"], None, True)
        given["level"].add_(y[1].relu_().detach())
        return [y.sum()]

    compare(graph, given, run_eagerly)
