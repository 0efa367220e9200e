"""Every rank runs each of these, in this order."""

import time
from unittest.mock import patch

import psutil
import torch
from pytest import raises  # noqa: PT013
from torch import nn
from torch.testing import assert_close

import tensorbid.hvd as hvd

SIZES = (1, 2, 3, 4)


def same_everywhere(*tensors, among=hvd.global_process_set):
    for tensor in tensors:
        gathered = hvd.allgather(tensor.detach()[None], process_set=among)
        assert all(torch.equal(tensor, other) for other in gathered)


def check_only_loopback_is_listened_on(rank, size):
    sockets = psutil.Process().net_connections()
    addresses = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert addresses <= {"127.0.0.1", "::1"}


def check_allreduce(rank, size):
    all_values = torch.arange(1.0, size + 1)[:, None] * torch.tensor([1.0, -2.0])
    own = all_values[rank].clone()
    expected = {
        hvd.Average: all_values.mean(0),
        hvd.Sum: all_values.sum(0),
        hvd.Min: all_values.amin(0),
        hvd.Max: all_values.amax(0),
        hvd.Product: all_values.prod(0),
    }
    for op, result in expected.items():
        assert_close(hvd.allreduce(own, op=op), result)
    assert_close(hvd.allreduce(own), expected[hvd.Average])
    assert_close(hvd.allreduce(own, False, "sum"), expected[hvd.Sum])
    scaled = hvd.allreduce(own, prescale_factor=0.5, postscale_factor=6)
    assert_close(scaled, 3 * expected[hvd.Average])
    assert torch.equal(own, all_values[rank])
    assert hvd.allreduce_(own, op=hvd.Sum) is own
    assert_close(own, expected[hvd.Sum])
    narrowed = hvd.allreduce(torch.tensor(1.0001), compression=hvd.Compression.fp16)
    assert_close(narrowed, torch.tensor(1.0), rtol=0, atol=0)


def check_allreduce_of_any_type_and_layout(rank, size):
    assert_close(hvd.allreduce(torch.tensor(2**60 + rank)), torch.tensor(2**60 + (size - 1) // 2))
    assert hvd.allreduce(torch.ones(0, 3)).shape == (0, 3)
    grid = torch.ones(3, 2)
    hvd.allreduce_(grid[:, 0], op=hvd.Sum)
    assert grid.tolist() == [[size, 1]] * 3
    types = (torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.uint8, torch.float64)
    ones = [torch.ones(2, index + 1, dtype=dtype) for index, dtype in enumerate(types)]
    sums = [each * size for each in ones]
    assert_close(hvd.grouped_allreduce(ones, op=hvd.Sum), sums)
    assert_close(hvd.synchronize(hvd.grouped_allreduce_async(ones, op=hvd.Sum)), sums)
    hvd.grouped_allreduce_(ones, op=hvd.Sum)
    assert_close(ones, sums)
    with torch.inference_mode():
        assert hvd.allreduce_(torch.ones(()), op=hvd.Sum) == size


def check_named_calls_pair_up_in_any_order(rank, size):
    numbers = [(rank + step) % 3 for step in range(3)]
    handles = {n: hvd.allreduce_async(torch.full([n + 1], n), name=str(n)) for n in numbers}
    for number, handle in handles.items():
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert hvd.synchronize(handle).tolist() == [number] * (number + 1)
        assert hvd.synchronize(handle) is None


def check_a_call_waits_for_every_rank(rank, size):
    if rank == 0 and size > 1:
        handle = hvd.allgather_async(torch.ones(1), "late")
        assert not hvd.poll(handle)
        with raises(ValueError, match="'late' is still running"):
            hvd.allgather_async(torch.ones(1), "late")
    hvd.barrier()
    if rank or size == 1:
        handle = hvd.allgather_async(torch.ones(1), "late")
    assert len(hvd.synchronize(handle)) == size


def check_allgather(rank, size):
    rows = [torch.full([each, 2], each, dtype=torch.int16) for each in range(size)]
    assert_close(hvd.allgather(rows[rank]), torch.cat(rows))
    assert hvd.allgather(torch.tensor(rank == 0)).tolist() == [True] + [False] * (size - 1)
    assert hvd.allgather(torch.ones(0, 2)).shape == (0, 2)
    objects = [{"rank": each, "text": "x" * 99 * each} for each in range(size)]
    assert hvd.allgather_object(objects[rank]) == objects


def check_grouped_allgather(rank, size):
    def group(rank):
        return torch.full([rank, 2], rank), torch.full([size - rank], 0.5), torch.ones(0, 3)

    expected = tuple(map(torch.cat, zip(*map(group, range(size)), strict=True)))
    assert_close(hvd.grouped_allgather(group(rank)), expected)
    assert_close(hvd.synchronize(hvd.grouped_allgather_async(group(rank), "group")), expected)


def check_reducescatter(rank, size):
    for rows in (0, 1, size, 2 * size + 1, 3 * size - 1):
        terms = torch.arange(size * rows * 2.0).view(size, 2, rows).mT
        own, before = terms[rank], terms.clone()
        total = terms.sum(0).tensor_split(size)[rank]
        assert_close(hvd.reducescatter(own), total / size)
        assert_close(hvd.synchronize(hvd.reducescatter_async(own, "rows", hvd.Sum)), total)
        scaled = hvd.reducescatter(own, prescale_factor=0.5, postscale_factor=6)
        assert_close(scaled, 3 * total / size)
        assert torch.equal(terms, before)
    large = hvd.reducescatter(torch.full([size], 2**60 + rank))
    assert large.tolist() == [2**60 + (size - 1) // 2]
    narrowed = hvd.reducescatter(torch.full([size], 1.0001), compression=hvd.Compression.fp16)
    assert_close(narrowed, torch.ones(1), rtol=0, atol=0)


def check_grouped_reducescatter(rank, size):
    types = (torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.uint8)
    group = [torch.arange(1 + rows).to(dtype) for rows, dtype in enumerate(types)]
    shares = [each.tensor_split(size)[rank] for each in group]
    assert_close(hvd.grouped_reducescatter(group), shares)
    handle = hvd.grouped_reducescatter_async(group, op=hvd.Sum, prescale_factor=2)
    assert_close(hvd.synchronize(handle), [2 * size * each for each in shares])


def check_sparse_allreduce(rank, size):
    def terms(rank):
        """Rank 0 has no entries, and the others repeat an index."""
        indices = torch.tensor([[rank, 4] * rank], dtype=torch.int64)
        values = torch.full([2 * rank, 3], rank + 0.5)
        return torch.sparse_coo_tensor(indices, values, [6, 3], check_invariants=True)

    total = sum(terms(each).to_dense() for each in range(size))
    cases = {
        "rows": (terms(rank), hvd.Sum, total),
        "elements": (terms(rank).to_dense().to_sparse(), hvd.Average, total / size),
        "integers": (torch.tensor([0, 7]).to_sparse(), hvd.Average, torch.tensor([0, 7])),
    }
    order = sorted(cases, reverse=rank == 0)
    handles = {
        name: hvd.sparse_allreduce_async(cases[name][0], name, cases[name][1]) for name in order
    }
    for name, (own, _, expected) in cases.items():
        assert handles[name]().sparse_dim() == own.sparse_dim()
        assert_close(handles[name]().to_dense(), expected)


def check_broadcast(rank, size):
    root, own = size - 1, torch.tensor([rank, 7]).bfloat16()
    assert hvd.broadcast(own, root).tolist() == [root, 7]
    assert own[0] == rank
    assert hvd.broadcast_(own, root_rank=root, name="own") is own
    assert own[0] == root
    assert hvd.broadcast_object({rank: range(rank)}, root) == {root: range(root)}
    assert hvd.broadcast_object(rank) == 0


def check_alltoall(rank, size):
    assert hvd.alltoall(torch.arange(size) + 10 * rank).tolist() == list(range(rank, 10 * size, 10))
    splits = list(range(size))
    rows, received = hvd.alltoall(torch.full([sum(splits), 2], rank), splits)
    assert rows.tolist() == [[sender] * 2 for sender in range(size) for _ in range(rank)]
    assert received.tolist() == [rank] * size


def check_gradients_flow_through_collectives(rank, size):
    def gradient(collective, rows):
        x = torch.ones(rows, requires_grad=True)
        (collective(x).sum() * (rank + 1)).backward()
        return x.grad.tolist()

    mean = (size + 1) / 2
    assert gradient(hvd.allreduce, 1) == [mean]
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, postscale_factor=2), 1) == [
        2 * mean * size
    ]
    assert gradient(hvd.allgather, rank + 1) == [mean] * (rank + 1)
    assert gradient(lambda x: hvd.broadcast(x, 0), 1) == [mean * (rank == 0)]
    assert gradient(hvd.alltoall, size) == list(range(1, size + 1))
    owners = [1, *range(1, size + 1)]
    assert gradient(hvd.reducescatter, size + 1) == owners
    options = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 4}
    assert gradient(lambda x: hvd.reducescatter(x, **options), size + 1) == [
        2 * size * each for each in owners
    ]


def check_gradients_flow_through_groups(rank, size):
    def gradients(collective, rows):
        used, unused = (torch.ones(count, requires_grad=True) for count in (rows, 2))
        outputs = collective([used, torch.arange(3), unused])
        (outputs[0].sum() * (rank + 1)).backward()
        assert unused.grad.tolist() == [0, 0]
        return used.grad.tolist()

    assert gradients(hvd.grouped_allgather, rank + 1) == [(size + 1) / 2] * (rank + 1)
    assert gradients(hvd.grouped_reducescatter, size) == list(range(1, size + 1))


def check_bad_calls_are_refused(rank, size):
    one = torch.ones(1)
    for message, call in {
        "not both": lambda: hvd.allreduce(one, average=True, op=hvd.Sum),
        "not float": lambda: hvd.allreduce(1.0),
        "root_rank must be": lambda: hvd.broadcast(one, size),
        "add up to 1": lambda: hvd.alltoall(one, [2] * size),
        "a scalar has none": lambda: hvd.reducescatter(one[0]),
        "not hvd.Max": lambda: hvd.reducescatter(one, op=hvd.Max),
        "not hvd.Min": lambda: hvd.sparse_allreduce_async(one.to_sparse(), "x", hvd.Min),
        "Expected a sparse": lambda: hvd.sparse_allreduce_async(one, "x", hvd.Sum),
        "Expected a dense": lambda: hvd.allreduce(one.to_sparse()),
        "must be an hvd.ProcessSet": lambda: hvd.barrier(process_set=[0]),
        "never given out": lambda: hvd.poll(-1),
        "state_dict": lambda: hvd.broadcast_parameters(nn.Sequential(), 0),
    }.items():
        with raises(ValueError, match=message):
            call()
    for name, call in {
        "Adasum": lambda: hvd.allreduce(one, op=hvd.Adasum),
        "init": lambda: hvd.init(comm=[0]),
        "elastic": lambda: hvd.elastic.run,
    }.items():
        with raises(NotImplementedError, match=f"leaves out Horovod's {name}"):
            call()
    assert not hasattr(hvd, "elastic")
    assert hvd.gloo_built()
    assert not hvd.mpi_built()


def check_ranks_that_disagree_all_get_an_error_and_go_on(rank, size):
    if size == 1:
        return
    for message, call in {
        r"shape in allreduce 'x': rank 0 has \[1\], and rank 1 has \[2\]": lambda: hvd.allreduce(
            torch.ones(rank + 1), name="x"
        ),
        "Mismatched type": lambda: hvd.allgather(torch.tensor([1.0 if rank else 1])),
        "shape in reducescatter number": lambda: hvd.reducescatter(torch.ones(size + rank)),
        "shape in reducescatter 'group'": lambda: hvd.grouped_reducescatter(
            [torch.ones(size)] * (rank + 1), "group"
        ),
        "op in reducescatter": lambda: hvd.reducescatter(
            torch.ones(size), op=hvd.Sum if rank else hvd.Average
        ),
        "shape in allgather": lambda: hvd.grouped_allgather(
            [torch.ones(1), torch.ones(1, rank + 1)]
        ),
        r"sparse shape .* rank 1 has \[2\]": lambda: hvd.sparse_allreduce_async(
            torch.ones(rank + 1).to_sparse(), "x", hvd.Sum
        )(),
        "Mismatched root_rank": lambda: hvd.broadcast(torch.ones(1), rank),
    }.items():
        with raises(hvd.HorovodInternalError, match=message):
            call()
    with (
        patch("node.rig.matching.DEADLOCK_SECONDS", 0),
        raises(hvd.HorovodInternalError, match=r"allreduce '1' on ranks \[1\]"),
    ):
        hvd.allreduce(torch.ones(1), name=str(rank))
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size


def check_parameters_are_broadcast_and_ties_go_once(rank, size):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    model(torch.arange(4))
    with patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as sent:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    shapes = [len(call.args[0]) for call in sent.call_args_list]
    assert shapes.count(model[0].weight.nbytes) == (size > 1)
    assert model[2].weight is model[0].weight
    same_everywhere(*model.state_dict().values())
    for listed in (nn.Module.named_parameters, nn.Module.parameters):
        layer = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        hvd.broadcast_parameters(listed(layer), size - 1)
        same_everywhere(layer.weight, layer.bias)


def check_an_optimizer_that_only_the_root_resumed_is_broadcast(rank, size):
    weight = nn.Parameter(torch.ones(2))
    plain = torch.optim.AdamW([weight], lr=1 + rank)
    if rank == 0:
        weight.grad = torch.ones(2)
        plain.step()
    before = weight.clone()
    scheduler = torch.optim.lr_scheduler.StepLR(plain, 1, gamma=0.5)
    optimizer = hvd.DistributedOptimizer(plain)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert isinstance(optimizer, torch.optim.AdamW)
    assert torch.equal(weight, before)
    assert optimizer.state[weight]["step"] == 1
    same_everywhere(optimizer.state[weight]["exp_avg"])
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def check_an_optimizer_with_no_state_is_left_with_zero_gradients(rank, size):
    model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2))
    table, weight, frozen = model.parameters()
    frozen.requires_grad_(False)
    before = weight.clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.5)
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    assert frozen.grad is None
    assert weight.grad.tolist() == [[0, 0]] * 2
    assert torch.equal(weight, before)
    model(torch.tensor([1])).sum().backward()
    assert table.grad.coalesce().indices().tolist() == [[1]]

    optimizer = torch.optim.SparseAdam([table])
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert table.grad.is_sparse
    assert not table.grad.to_dense().any()
    optimizer.step()
    table.grad = None
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert table.grad is None


def check_it_starts_again_after_a_shutdown(rank, size):
    hvd.barrier()
    hvd.shutdown()
    assert not hvd.is_initialized()
    with raises(ValueError, match=r"hvd\.init"):
        hvd.rank()
    if size == 1:
        with patch.dict("os.environ", HOROVOD_SIZE="2"), raises(NotImplementedError, match="rig"):
            hvd.init()
    hvd.init()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size
