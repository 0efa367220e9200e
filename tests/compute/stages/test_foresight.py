"""A replay checks a generated answer in a few passes, with the bits of one pass for each token."""

from unittest import mock

import numpy as np
import pytest

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.compute.stages import calls
from market.compute.stages.frames import write_frame
from market.compute.stages.language.decoder import Decoder
from market.compute.stages.runner import StageRunner, first_state
from market.protocol.runs import KeptSessions, RunOfCalls, log_entry, log_header
from market.protocol.task import Task
from tests.compute.stages.models import language_model

pytestmark = pytest.mark.slow


class Stage:
    """This replays calls on a stage that holds a whole language model."""

    def __init__(self, distribute):
        _, twin = distribute(model := language_model(), stages=1, training=False)
        self.span = calls.LayerSpan(start=0, stop=model.config.num_hidden_layers + 2, last=1)
        self.width = model.config.hidden_size
        self.store, self.plan, self.kept = twin.store, twin.plan, KeptSessions()
        live = StageRunner(self.store.read(twin.plan.work), self.store.read, "cpu")
        self.runner = RunOfCalls(live, self.store.read, self.kept)

    def extend(self, cache, past, first):
        name = calls.IDS if np.ndim(first) == 1 else calls.EMBEDDED
        action = calls.Extend(span=self.span, cache=cache, past=past)
        return write_frame(calls.StageCall(stage=0, action=action), {name: np.array([first])})

    def run(self, made, state=None, **options):
        log = self.store.write(log_header(digest_of(b""), 0) + b"".join(map(log_entry, made)))
        task = Task(units=10**9, inputs=(log, *self.plan.stages[0].blobs), parameters={})
        with mock.patch.object(Decoder, "extend", autospec=True, side_effect=Decoder.extend) as spy:
            return self.runner.run(task, state or first_state(0), **options), spy.call_count


@pytest.fixture
def stage(distribute):
    return Stage(distribute)


def test_interleaved_answers_are_checked_in_a_few_passes_with_the_same_bits(stage):
    release = write_frame(calls.StageCall(stage=0, action=calls.Release(caches=(1,))), {})
    made = [stage.extend(cache, 0, [3, 4, 5]) for cache in (0, 1)]
    made += [
        stage.extend(cache, 3 + n, [(7 * n + cache) % 20]) for n in range(9) for cache in (0, 1)
    ]
    made += [release, *(stage.extend(1, n, [n]) for n in range(5))]
    made += [stage.extend(0, 12 + n, [n % 20]) for n in range(19)]
    one_by_one, passes = stage.run(made, takes_shortcuts=False)
    assert passes == len(made) - 1
    assert stage.run(made) == (one_by_one, 5)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e38, 1e20])
def test_a_later_token_that_overflows_changes_no_earlier_reply(stage, odd):
    vectors = np.random.default_rng(0).standard_normal((8, 1, stage.width), np.float32)
    vectors[5, 0, ::2] = odd
    made = [stage.extend(0, n, vector) for n, vector in enumerate(vectors)]
    assert stage.run(made)[0] == stage.run(made, takes_shortcuts=False)[0]


def test_a_bad_token_is_refused_as_it_would_be_alone(stage):
    made = [stage.extend(0, n, [token]) for n, token in enumerate([1, 2, 3, 10**6])]
    with pytest.raises(TaskError, match="input_ids must be"):
        stage.run(made)


def test_the_next_run_goes_on_in_the_same_session_until_memory_is_short(stage):
    first, second = ([stage.extend(0, n, [n]) for n in range(at, at + 4)] for at in (0, 4))
    state = stage.run(first)[0].state
    with mock.patch.object(stage.runner, "open", wraps=stage.runner.open) as opening:
        kept = stage.run(second, state)[0]
        assert not opening.called
        assert stage.run(second, state)[0] == kept
        assert [stage.kept.give_up(), stage.kept.give_up()] == [True, False]
        assert stage.run(second, stage.run(first)[0].state)[0] == kept
    assert opening.call_count == 3
