import numpy as np
import pytest
from safetensors.numpy import load

from market.compute.program.tensors import pack
from market.compute.training.compression import codec_of
from market.protocol.arithmetic import TOLERANCE
from market.protocol.screens import MAX_HARM


def changed(update, name, change):
    arrays = {key: array for key, array in load(update).items() if key != ".format"}
    return pack("update", arrays | {name: change(arrays[name]).astype(arrays[name].dtype)}, 2)


def scaled(job, update, factor):
    codec = codec_of(job.training)
    true = codec.decode(update)
    return codec.encode(factor * true.dense(job.prepared.parameters), true.buffers, bytes(32))


@pytest.fixture(scope="module")
def honest(job):
    task = job.training.task(8, 0, job.first)
    return task, job.run(task)[0]


def test_sizes_follow_the_update_and_its_buffers(job, honest):
    change, buffers = job.trainer.screen(honest[1])
    assert job.trainer.screen(scaled(job, honest[1], 100))[0] > 10 * change
    variance = next(spec.name for spec in job.training.layout.buffers if "var" in spec.name)
    assert job.trainer.screen(changed(honest[1], variance, lambda a: a * 100))[1] > 10 * buffers


def test_an_update_that_wrecks_the_model_shows_on_the_probe_batch(job, honest):
    task, update = honest
    job.visible = {*job.training.inputs, *job.training.probe(job.first).inputs}
    assert job.trainer.harm(task, update) < 1
    assert job.trainer.harm(task, scaled(job, update, -30)) > MAX_HARM


def test_rounding_is_near_and_other_work_is_far(job, honest):
    _, update = honest
    rounded = changed(update, ".exact", lambda a: a.astype(np.float16))
    assert 0 == job.trainer.distance(update, update) < job.trainer.distance(rounded, update) < 0.01
    other, _ = job.run(job.training.task(8, 1, job.first))
    assert job.trainer.distance(other, update) > TOLERANCE
    assert job.trainer.distance(scaled(job, update, -1), update) > 2 * TOLERANCE
