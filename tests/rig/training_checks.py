"""Every rank trains beside one process that takes the combined batch, and compares."""

import copy
import gc
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch
from pytest import raises, warns  # noqa: PT013
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tensorbid.hvd as hvd
from node.rig.exchange import Exchange
from node.rig.horovod.world import World, current
from node.rig.planner import Cost, Link
from tensorbid import TensorbidError
from tests.rig.collective_checks import same_everywhere

SIZES = (1, 2, 4)
ROWS = 4
SLOW_LINK = Link(Cost(0, 1e-6))
"""On this link sending early always pays, so the plan has several messages even under load."""


@dataclass
class Side:
    """This holds the distributed model or the lone one, with the ranks whose batches it takes."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    ranks: list[int]

    @property
    def is_distributed(self):
        return hasattr(self.optimizer, "synchronize")

    def backward(self, seed, forward=None):
        """`forward(x, rank)` lets ranks take different paths."""
        batches = [batch(seed, rank) for rank in self.ranks]
        x, y = map(torch.cat, zip(*batches, strict=True))
        if forward:
            scores = torch.cat(list(map(forward, x.split(ROWS), self.ranks)))
        else:
            scores = self.model(x)
        loss = nn.functional.cross_entropy(scores, y)
        loss.backward()
        return loss

    def train(self, seed, forward=None):
        self.optimizer.zero_grad()
        self.backward(seed, forward)
        self.optimizer.step()


def batch(seed, rank):
    chance = torch.Generator().manual_seed(100 * seed + rank)
    x = torch.randn(ROWS, 8, generator=chance)
    return x, x.argmax(1)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def compare(
    step, build=mlp, steps=10, optimize=sgd, lone=None, atol=2e-6, link=SLOW_LINK, **options
):
    members = options.get("process_set", hvd.global_process_set)
    torch.manual_seed(hvd.rank())
    model = build()
    hvd.broadcast_parameters(model.state_dict(), members.ranks[0], members)
    alone = lone() if lone else copy.deepcopy(model)
    alone.load_state_dict(model.state_dict())
    optimizer = hvd.DistributedOptimizer(
        optimize(model.parameters()), model.named_parameters(), **options
    )
    ours = Side(model, optimizer, [hvd.rank()])
    theirs = Side(alone, optimize(alone.parameters()), members.ranks)
    with patch.object(World, "link", return_value=link) if link else nullcontext():
        for number in range(steps):
            step(ours, number)
            step(theirs, number)
    same_everywhere(*model.state_dict().values(), among=members)
    if atol is not None:
        assert_close(model.state_dict(), alone.state_dict(), rtol=1e-5, atol=atol)
    return ours, theirs


def check_fifty_steps_match_one_process(rank, size):
    ours, _ = compare(Side.train, steps=50, link=None)
    schedule = ours.optimizer.schedule
    if size > 1:
        assert schedule.link.transfer.alpha > 0
        assert schedule.link.transfer.beta > 0
        assert hvd.allgather_object(schedule) == [schedule] * size
        assert schedule.projected(64).added_seconds > schedule.added_seconds > 0
    compare(Side.train, steps=50, optimize=lambda each: torch.optim.AdamW(each, lr=0.01))


def check_messages_leave_during_the_backward_pass_from_the_gradients_own_memory(rank, size):
    if size == 1:
        return
    ours, _ = compare(Side.train)
    count = len(ours.optimizer.schedule.plan)
    ours.optimizer.zero_grad()
    with patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as sent:
        ours.backward(0)
        assert sent.call_count == count - 1 > 0
        ours.optimizer.step()
    buffers = {call.args[0].untyped_storage() for call in sent.call_args_list}
    assert sent.call_count == count
    assert buffers == {each.grad.untyped_storage() for each in ours.model.parameters()}


def check_tied_frozen_and_unused_parameters(rank, size):
    def build():
        model = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        model[2].weight = model[0].weight
        model[1].requires_grad_(False)
        return model

    def step(side, number):
        first, frozen, tied, seldom, late, _never = side.model

        def forward(x, rank):
            x = tied(frozen(first(x).tanh()))
            x = seldom(x) if (number + rank) % 5 == 0 else x
            return late(x) if number < 8 or rank == number % 4 else x

        side.optimizer.zero_grad()
        side.backward(number, forward)
        if side.is_distributed:
            hvd.barrier()
        side.optimizer.step()

    ours, _ = compare(step, build, steps=16)
    assert ours.model[5].weight.grad is None
    assert ours.model[2].weight is ours.model[0].weight
    assert size == 1 or sorted(ours.optimizer.schedule.sizes) == [32] * 5 + [256] * 4


def check_accumulation_across_the_end_of_an_epoch(rank, size):
    """An epoch has five batches and a step has three, so two are left over."""

    def carry_over(side, _epoch):
        for index in range(5):
            side.backward(index)
            if index == 2:
                side.optimizer.step()
                side.optimizer.zero_grad(set_to_none=False)

    def step_early(side, epoch):
        carry_over(side, epoch)
        side.optimizer.step()
        side.optimizer.zero_grad()

    def throw_away(side, epoch):
        side.optimizer.zero_grad()
        carry_over(side, epoch)

    for loop in (carry_over, step_early, throw_away):
        compare(loop, steps=8, backward_passes_per_step=3)


def check_ranks_may_make_different_numbers_of_passes(rank, size):
    def step(side, number):
        side.optimizer.zero_grad()
        for each in side.ranks:
            for index in range((number + each) % 3):
                x, y = batch(index, each)
                (nn.functional.cross_entropy(side.model(x), y) / size).backward()
        side.optimizer.step()

    compare(step, op=hvd.Sum)


def check_gradients_that_are_thrown_away_once_sent(rank, size):
    """A discriminator's gradients are treated like this after the generator's pass."""

    def step(side, number):
        for _ in range(1 + number % 2):
            side.backward(99)
        if number % 3:
            side.model.zero_grad()
        else:
            side.optimizer.zero_grad(set_to_none=False)
        side.backward(number)
        side.optimizer.step()

    compare(step, steps=12)


def check_a_layer_that_is_checkpointed_twice(rank, size):
    def step(side, number):
        def forward(x, _rank):
            x = side.model[0](x)
            for _ in range(2):
                x = checkpoint(side.model[1:], x, use_reentrant=True)
            return x

        side.train(number, forward)

    compare(step)


def check_clipping(rank, size):
    def step(side, number):
        side.optimizer.zero_grad()
        side.backward(number)
        if side.is_distributed:
            side.optimizer.synchronize()
        assert nn.utils.clip_grad_norm_(side.model.parameters(), 0.05) > 0.05
        with side.optimizer.skip_synchronize() if side.is_distributed else nullcontext():
            side.optimizer.step()

    ours, _ = compare(step)
    ours.optimizer.synchronize()
    with warns(UserWarning, match="skip_synchronize"):
        ours.optimizer.step()
    if size > 1:
        ours.backward(0)
        nn.utils.clip_grad_norm_(ours.model.parameters(), 0.05)
        with raises(TensorbidError, match=r"Call optimizer\.synchronize\(\) before you clip"):
            ours.optimizer.step()


def check_closures_and_step_hooks(rank, size):
    calls = []

    def step(side, number):
        side.optimizer.load_state_dict(side.optimizer.state_dict())
        side.optimizer.zero_grad()
        with side.optimizer.register_step_post_hook(lambda *_: calls.append(number)):
            assert side.optimizer.step(lambda: side.backward(number)) > 0

    compare(step, steps=8)
    assert calls == sorted([*range(8)] * 2)


def check_compression_and_predivision(rank, size):
    compare(Side.train, gradient_predivide_factor=3)
    ours, _ = compare(Side.train, atol=1e-3, compression=hvd.Compression.fp16)
    assert size == 1 or sum(ours.optimizer.schedule.sizes) == 2 * 3 * 72
    weight = nn.Parameter(torch.zeros(1))
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": size}
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)
    weight.grad = torch.tensor([49152.0])
    optimizer.step()
    assert weight == -49152


def check_sparse_gradients_mixed_types_and_layouts(rank, size):
    def build():
        convolution = nn.Conv2d(2, 2, 2, padding="same", dilation=2)
        convolution.to(memory_format=torch.channels_last)
        return nn.ModuleList([nn.Embedding(8, 8, sparse=True), convolution, mlp().double()])

    def step(side, number):
        table, convolution, last = side.model

        def forward(x, _rank):
            image = (x + table(x.argmin(1))).view(-1, 2, 2, 2)
            return last(convolution(image).flatten(1).double())

        side.train(number, forward)
        assert table.weight.grad.is_sparse

    for as_dense in (False, True):
        ours, _ = compare(step, build, optimize=plain_sgd, sparse_as_dense=as_dense)
        assert size == 1 or len(ours.optimizer.schedule.sizes) == 8 + as_dense


def check_sparse_gradients_keep_their_rows_and_never_become_dense(rank, size):
    """SparseAdam moves each row that a gradient names, even if its values there are zeros."""

    def step(side, number):
        side.optimizer.zero_grad()
        for each in side.ranks:
            if (number + each) % 3 and number != 4:
                rows = side.model(torch.tensor([each, 5, 5]))
                (rows.square().sum() * (number % 2)).backward()
        side.optimizer.step()
        assert number != 4 or side.model.weight.grad is None

    def build():
        return nn.Embedding(6, 2, sparse=True)

    def optimize(parameters):
        return torch.optim.SparseAdam(parameters, lr=0.1)

    with patch.object(torch.Tensor, "to_dense", side_effect=AssertionError):
        compare(step, build, optimize=optimize, op=hvd.Sum)


def check_gradients_that_are_sparse_only_at_times(rank, size):
    def build():
        return nn.ModuleList(nn.Embedding(8, 8, sparse=True) for _ in range(2))

    def step(side, number):
        early, late = side.model

        def forward(x, rank):
            x = x + early(x.argmin(1))
            x = x + late(x.argmax(1)) if number > 1 else x
            return x @ early.weight if number == 3 and rank == 0 else x

        side.train(number, forward)
        assert early.weight.grad.is_sparse == (number != 3)

    compare(step, build, optimize=plain_sgd)


def check_a_sparse_and_a_dense_optimizer_take_turns(rank, size):
    optimizers = {}

    def step(side, number):
        if side.is_distributed:
            if number == 0:
                other = plain_sgd(side.model.parameters())
                optimizers[0] = side.optimizer
                optimizers[1] = hvd.DistributedOptimizer(other, sparse_as_dense=True)
            side.optimizer = optimizers[number % 2]
        side.train(number, lambda x, _rank: side.model(x.argmin(1)))

    compare(step, lambda: nn.Embedding(8, 8, sparse=True), steps=4, optimize=plain_sgd)


def check_unfreezing_and_changing_optimizers(rank, size):
    def build():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def step(side, number):
        side.model[0].requires_grad_(number >= 8)
        side.model[4].requires_grad_(number < 12)
        if number == 17:
            other = sgd(side.model.parameters())
            side.optimizer = hvd.DistributedOptimizer(other) if side.is_distributed else other
        side.train(number)

    compare(step, build, steps=20)


def check_batchnorm_statistics_are_merged(rank, size):
    def build():
        return nn.Sequential(nn.BatchNorm1d(8, affine=False), mlp(), nn.BatchNorm1d(8).eval())

    ours, theirs = compare(Side.train, build, atol=None)
    assert_close(ours.model[0].running_mean, theirs.model[0].running_mean)
    assert ours.model[2].running_var.tolist() == [1] * 8


def check_sync_batchnorm_matches_one_process(rank, size):
    def build(norm):
        first = nn.Linear(8, 8, bias=False), nn.Unflatten(1, (4, 2)), norm(4), nn.Flatten()
        return nn.Sequential(*first, nn.Tanh(), norm(8, momentum=None, affine=False), mlp())

    compare(Side.train, lambda: build(hvd.SyncBatchNorm), lone=lambda: build(nn.BatchNorm1d))


def check_on_nccl_no_gradient_is_sent_beside_sync_batchnorm(rank, size):
    def build(norm):
        return nn.Sequential(nn.Linear(8, 8, bias=False), norm(8), mlp())

    def send_next(exchange):
        assert torch._C._current_graph_task_id() == -1, "a gradient left in the backward pass"
        usual(exchange)

    usual = Exchange._send_next
    with (
        patch("node.rig.horovod.batchnorm._needs_one_order", return_value=True),
        patch.object(Exchange, "_send_next", send_next),
    ):
        compare(Side.train, lambda: build(hvd.SyncBatchNorm), lone=lambda: build(nn.BatchNorm1d))
    if peers := current().peers:
        peers.may_overlap = True


def check_sync_batchnorm_takes_uneven_and_empty_batches(rank, size):
    torch.manual_seed(0)
    counts = [3, 0, 1, 5][:size]
    whole = (1000 + torch.randn(sum(counts), 2, 3, dtype=torch.float64)).requires_grad_()
    weights = torch.randn_like(whole)
    expected = nn.BatchNorm1d(2).double()(whole)
    expected.backward(weights)
    own = whole.detach().split(counts)[rank].requires_grad_()
    output = hvd.SyncBatchNorm(2).double()(own)
    output.backward(weights.split(counts)[rank])
    assert_close(output, expected.split(counts)[rank])
    assert_close(own.grad, whole.grad.split(counts)[rank])


def check_bad_optimizers_are_refused(rank, size):
    model = mlp()
    named = list(model.named_parameters())
    for message, options in {
        "pairs": {"named_parameters": model.parameters()},
        "unique": {"named_parameters": named + named[:1]},
        "lacks": {"named_parameters": named[1:]},
        "1 or more": {"backward_passes_per_step": 0},
        "needs op=hvd.Average": {"op": hvd.Sum, "gradient_predivide_factor": 2},
    }.items():
        with raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(model.parameters()), **options)
    if size > 1:
        optimizer = hvd.DistributedOptimizer(sgd(nn.Linear(1, 1 + rank).parameters()))
        with raises(hvd.HorovodInternalError, match=r"rank 1 has parameter 0 of .* \[2, 1\]"):
            optimizer.step()


def check_a_finished_model_is_freed(rank, size):
    weight = weakref.ref(compare(Side.train)[0].model[0].weight)
    gc.collect()
    assert weight() is None
