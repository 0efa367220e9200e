"""Read each round's training loss from its updates, and its learning rate from the plan."""

from collections.abc import Sequence
from statistics import median

from market.compute.training.optimizers import learning_rate
from market.compute.training.plan import Training
from market.compute.training.updates import stated_loss
from market.protocol.training_rounds import Round
from node.blobs.store import BlobStore
from node.poster.records.folder import Trained


def read_trained(
    training: Training, rounds: Sequence[Round], start: int, store: BlobStore
) -> tuple[Trained, ...]:
    """Return the loss and learning rate of each of `rounds`, which follow the first `start`.

    The loss is the median of those that the miners state, so that one lie cannot move it far.
    """
    trained = []
    for index, merged in enumerate(rounds, start):
        stated = (stated_loss(store.path(each.output)) for each in merged.contributions)
        losses, stop = [loss for loss in stated if loss is not None], training.rounds[index].stop
        loss, lr = median(losses) if losses else None, learning_rate(training, stop - 1)
        trained.append(Trained(step=stop, loss=loss, lr=lr, seconds=merged.seconds))
    return tuple(trained)
