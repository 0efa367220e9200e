"""Every rank runs each of these, and some ranks run out of work before the others."""

import gc
import time
from unittest.mock import patch

import torch
from pytest import raises  # noqa: PT013
from torch import nn
from torch.testing import assert_close

import tensorbid.hvd as hvd
from node.rig.horovod.world import World
from tests.rig.training_checks import SLOW_LINK, Side, batch, compare, mlp, sgd

SIZES = (1, 2, 3)


def check_joined_ranks_add_zeros(rank, size):
    for order in (list(range(size)), list(range(size))[::-1]):
        for number in range(order.index(rank)):
            active = size - 1 - number
            assert hvd.allreduce(torch.full([2, 3], float(size))).tolist() == [[active] * 3] * 2
            group = [torch.ones(2), torch.ones(0), torch.tensor(3), torch.ones(1)]
            assert_close(hvd.grouped_allreduce(group, op=hvd.Sum), [active * x for x in group])
            hvd.barrier()
        assert hvd.join() == order[-1]
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size


def check_the_last_to_join_is_named_when_all_did_the_same_work(rank, size):
    hvd.barrier()
    if rank == 0 and size > 1:
        time.sleep(0.5)
    assert hvd.join() == 0


def check_a_call_that_was_started_before_a_join_counts(rank, size):
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    own = hvd.allreduce_async(torch.ones(1), name=f"only {rank}", op=hvd.Sum)
    hvd.join()
    assert (hvd.synchronize(handle), hvd.synchronize(own)) == (size, 1)


def check_calls_that_a_joined_rank_cannot_stand_in_for_fail(rank, size):
    x = torch.ones(size)
    if rank:
        for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)):
            with raises(hvd.HorovodInternalError, match=r"Ranks \[0\] have called join"):
                call(x)
        if size > 2:
            with raises(hvd.HorovodInternalError, match=r"rank 1 has \[1\], and rank 2 has \[2\]"):
                hvd.allreduce(torch.ones(rank))
        assert hvd.allreduce(x, op=hvd.Sum)[0] == size - 1
    hvd.join()
    assert len(hvd.allgather(x)) == size * size


def check_ranks_train_on_different_numbers_of_batches(rank, size):
    """Rank 0 has no batch in the first epoch, so it has joined before the ranks make a plan."""

    def build():
        return nn.ModuleList([nn.Embedding(8, 8, sparse=True), mlp()])

    def backward(model, number, rank, weight):
        x, y = batch(number, rank)
        scores = model[1](x + model[0](x.argmin(1)))
        (nn.functional.cross_entropy(scores, y) * weight).backward()

    def epoch(side, count):
        lengths = [4 * each for each in range(size)] if count == 0 else range(size + 1, 1, -1)
        for number in range(max(lengths[each] for each in side.ranks)):
            side.optimizer.zero_grad()
            for each in side.ranks:
                if number < lengths[each]:
                    backward(side.model, number, each, 1 / len(side.ranks))
            side.optimizer.step()
        if side.is_distributed:
            last = hvd.join()
            assert lengths[last] == max(lengths)
            hvd.broadcast_parameters(side.model.state_dict(), last)
            hvd.broadcast_optimizer_state(side.optimizer, last)

    ours, _ = compare(epoch, build, 2, lambda each: torch.optim.SGD(each, lr=0.1, momentum=0.5))
    assert size < 3 or ours.optimizer.schedule


def check_a_joined_rank_follows_two_optimizers_and_keeps_its_gradients(rank, size):
    weights = [nn.Parameter(torch.zeros(count)) for count in (1, 2)]
    first, second = (hvd.DistributedOptimizer(torch.optim.SGD([each], lr=1)) for each in weights)

    def step(optimizer, weight):
        optimizer.zero_grad()
        (weight.sum() * size * (rank + 1)).backward()
        optimizer.step()

    total = size * (size + 1) / 2
    with patch.object(World, "link", return_value=SLOW_LINK):
        step(first, weights[0])
        if rank:
            for number in (1, 0, 0, 1, 0):
                step((first, second)[number], weights[number])
        hvd.join()
    if rank:
        assert weights[0].tolist() == [-total - 3 * (total - 1)]
        assert weights[1].tolist() == [-2 * (total - 1)] * 2
    else:
        assert (weights[0].tolist(), weights[0].grad.tolist()) == ([-total], [total])
        assert weights[1].grad is None


def check_a_rank_joins_while_its_gradients_are_being_sent(rank, size):
    """A generator's backward pass leaves such gradients in a discriminator."""
    ours, _ = compare(Side.train)
    for number in range(1 + rank):
        ours.train(number)
        ours.backward(99)
    assert hvd.join() == size - 1
    ours.train(0)
    gradient = ours.model[0].weight.grad
    assert_close(hvd.allreduce(gradient), gradient)


def check_a_step_that_a_joined_rank_cannot_follow_fails_on_every_rank(rank, size):
    if size == 1:
        return
    for message in ("joined with 4 trained parameters", "lacks the optimizer"):
        model = mlp()
        model[0].requires_grad_(rank > 0)
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
        if rank == 0 and "lacks" in message:
            del optimizer
            gc.collect()
        hvd.barrier()
        with patch("node.rig.matching.DEADLOCK_SECONDS", 0.5):
            with raises(hvd.HorovodInternalError, match="different calls" if rank else message):
                optimizer.step() if rank else hvd.join()
            torch.distributed.barrier()
        hvd.shutdown()
        hvd.init()
