"""Every rank runs each of these, and makes calls with only some of the other ranks."""

import threading
from contextlib import contextmanager

import torch
from pytest import raises  # noqa: PT013
from torch import nn

import tensorbid.hvd as hvd
from tests.rig.collective_checks import same_everywhere
from tests.rig.training_checks import Side, compare, mlp, sgd

SIZES = (1, 2, 3, 4)


@contextmanager
def added(*lists):
    """Add a set for each list of ranks, and give the sets that include this rank."""
    sets = list(map(hvd.add_process_set, lists))
    yield [each for each in sets if each.included()]
    assert all(map(hvd.remove_process_set, sets))


def halves(size):
    return added(range(0, size, 2), range(1, size, 2))


def check_a_set_is_added_and_removed(rank, size):
    everyone = hvd.global_process_set
    assert (everyone.process_set_id, everyone.ranks) == (0, list(range(size)))
    assert (everyone.rank(), everyone.size(), everyone.included()) == (rank, size, True)
    assert not hvd.remove_process_set(everyone)
    threads, rest = threading.active_count(), hvd.ProcessSet(range(size - 1, 0, -1))
    for _ in range(2):
        assert (rest.process_set_id, rest.rank(), rest.size()) == (None, None, None)
        with raises(ValueError, match="is not added"):
            hvd.barrier(rest)
        assert hvd.add_process_set(rest) is rest
        assert (rest.process_set_id, rest.size(), rest.included()) == (1, size - 1, rank > 0)
        if rank:
            assert rest.rank() == rank - 1
            assert hvd.allgather_object(rank, process_set=rest) == list(range(1, size))
            with raises(ValueError, match="root_rank must be one of"):
                hvd.broadcast(torch.ones(1), 0, process_set=rest)
        else:
            for call in (rest.rank, lambda: hvd.barrier(rest)):
                with raises(ValueError, match="Rank 0 is not a member"):
                    call()
        assert hvd.remove_process_set(rest)
        assert not hvd.remove_process_set(rest)
    assert threading.active_count() == threads


def check_bad_sets_are_refused_on_every_rank(rank, size):
    for message, ranks in (
        ("exists already", range(size)),
        ("distinct ranks", [0, 0]),
        ("distinct ranks", [size]),
        ("list of ranks", [0.5]),
    ):
        with raises(ValueError, match=message):
            hvd.add_process_set(ranks)
    with raises(ValueError, match=r"list of hvd\.ProcessSet"):
        hvd.init(process_sets=[[0]])
    if size > 1:
        with raises(hvd.HorovodInternalError, match="Mismatched ranks in add_process_set"):
            hvd.add_process_set([rank])


def check_every_collective_stays_within_its_set(rank, size):
    if size == 1:
        return
    with halves(size) as (own,):
        members, count, within = own.ranks, own.size(), {"process_set": own}
        x, mean, root = torch.full([count], float(rank)), sum(members) / count, members[-1]
        assert hvd.allreduce(x, **within).tolist() == [mean] * count
        assert hvd.grouped_allreduce_([x.clone()], op=hvd.Max, **within)[0][0] == root
        assert hvd.allgather(x[:1], **within).tolist() == members
        assert hvd.grouped_allgather([x, x[:1]], **within)[1].tolist() == members
        assert hvd.alltoall(x, **within).tolist() == members
        assert hvd.reducescatter(x, **within).tolist() == [mean]
        assert hvd.broadcast(x, root, **within).tolist() == [root] * count
        assert hvd.broadcast_object(rank, root, **within) == root
        handle = hvd.sparse_allreduce_async(x.to_sparse(), "x", hvd.Average, own)
        assert handle().to_dense()[0] == mean
        for _ in range(rank % 2):
            hvd.barrier(own)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size

        def gradient(collective, *arguments):
            ones = torch.ones(count, requires_grad=True)
            (collective(ones, *arguments, **within).sum() * rank).backward()
            return ones.grad.tolist()

        assert gradient(hvd.allreduce) == gradient(hvd.allgather) == [mean] * count
        assert gradient(hvd.alltoall) == gradient(hvd.reducescatter) == members
        assert gradient(hvd.broadcast, root) == [mean * (rank == root)] * count

        optimizer = torch.optim.SGD([nn.Parameter(x)], lr=rank)
        hvd.broadcast_optimizer_state(optimizer, root, **within)
        assert optimizer.param_groups[0]["lr"] == root


def check_sets_overlap_and_report_their_own_mismatches(rank, size):
    if size < 3:
        return
    with added(range(size - 1), range(1, size)) as sets:
        sets = sets[::-1] if rank % 2 else sets
        one = torch.tensor(rank)
        handles = [hvd.allgather_async(one, "same name", each) for each in sets]
        assert [hvd.synchronize(each).tolist() for each in handles] == [s.ranks for s in sets]
        for each in sorted(sets, key=lambda each: each.ranks):
            first, second = each.ranks[:2]
            with raises(hvd.HorovodInternalError, match=f"rank {first} has .* rank {second} has"):
                hvd.reducescatter(torch.ones(rank + 1), process_set=each)


def check_each_set_trains_a_model_of_its_own(rank, size):
    if size == 1:
        return
    with halves(size) as (own,):
        ours, _ = compare(Side.train, steps=8 + rank % 2, link=None, process_set=own)
        assert own.size() == 1 or ours.optimizer.schedule.ranks == own.size()
    with raises(ValueError, match="is not added"):
        ours.train(0)
    compare(Side.train, steps=2)


def check_a_rank_outside_the_set_steps_alone(rank, size):
    rest = hvd.add_process_set(range(1, size))
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), process_set=rest)
    Side(model, optimizer, [rank]).train(0)
    torch.manual_seed(0)
    alone = mlp()
    Side(alone, sgd(alone.parameters()), rest.ranks if rank else [0]).train(0)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    if rank:
        same_everywhere(*model.parameters(), among=rest)
    hvd.remove_process_set(rest)


def check_init_adds_sets_and_shutdown_removes_them(rank, size):
    rest = hvd.ProcessSet(range(1, size))
    for _ in range(2):
        hvd.init(process_sets=[rest])
        hvd.init(process_sets=[rest])
        if rank:
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=rest) == size - 1
        hvd.barrier()
        hvd.shutdown()
        assert rest.process_set_id is None
    hvd.init(process_sets="dynamic")
    assert hvd.global_process_set.size() == size
