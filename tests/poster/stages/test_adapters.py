"""LoRA adapters on a split model compute, learn and save as `peft`'s do on one machine."""

import pytest
import torch
import transformers

from market.base.errors import InputError
from market.compute.stages.language_options import Adapter, Language
from node.poster.stages.probe import LANGUAGE
from tests.adapters import with_adapters
from tests.compute.stages.models import (
    assert_close,
    assert_same_gradients,
    decode,
    gradients,
    language_model,
    tokens,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]


def adapted(family="llama", **options):
    base = language_model(family, num_hidden_layers=2)
    return with_adapters(base, task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("phi3", {"use_rslora": True}), ("qwen2", {"target_modules": ["v_proj"]})],
)
def test_miners_build_adapters_into_their_blocks(distribute, family, options):
    local, ids = adapted(family, **options), tokens(2)
    model, twin = distribute(local, stages=2, micro_batches=1, replays=True)
    found, expected = model(ids, labels=ids).loss, local(ids, labels=ids).loss
    assert_close(found, expected)
    (found + expected).backward()
    assert_same_gradients(model, local)
    assert all("lora_" in name for name in gradients(model))
    assert not any(isinstance(call.code, str) for _, call in twin.actions("forward"))
    assert_close(decode(model, ids[0].tolist(), 6), local(ids[:1]).logits[0, 5:], 1e-4)


def test_a_wrapped_model_steps_on_miners_and_follows_disabling_and_merging(distribute, tmp_path):
    local, ids = adapted(), tokens(2)
    base, _ = distribute(language_model("llama", num_hidden_layers=2), stages=2, micro_batches=1)
    model = with_adapters(base, task_type="CAUSAL_LM")
    ours = model.create_optimizer(torch.optim.SGD, lr=0.1)
    assert ours.steps_on_miners
    for each, optimizer in ((model, ours), (local, torch.optim.SGD(local.parameters(), lr=0.1))):
        each(ids, labels=ids).loss.backward()
        optimizer.step()
    with model.disable_adapter(), local.disable_adapter():
        plain = local(ids).logits
        assert_close(model(ids).logits, plain, 1e-4)
        assert_close(decode(model, ids[0].tolist(), 6), plain[0, 5:], 1e-4)
    expected = local(ids).logits
    assert not torch.allclose(expected, plain, atol=0.01)
    assert_close(model(ids).logits, expected, 1e-4)
    assert torch.equal(*(each.generate(input_ids=ids, max_new_tokens=2) for each in (model, local)))
    with pytest.raises(InputError, match="Save the PeftModel"):
        base.save_pretrained(tmp_path)
    model.merge_adapter()
    assert_close(model(ids).logits, expected, 1e-4)
    model.unmerge_adapter()
    base.close()
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(merged(ids).logits, expected, 1e-4)


def test_a_frozen_base_takes_less_memory_and_less_pay_and_is_not_read_to_save(distribute, tmp_path):
    memories, costs, ids = [], [], tokens(1, 200)
    for has_adapters in (False, True):
        local = language_model("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=1)
        base, twin = distribute(local, stages=1)
        model = with_adapters(base, task_type="CAUSAL_LM") if has_adapters else base
        loss, twin.units_left = model(ids, labels=ids).loss, 10**6
        loss.backward()
        memories.append(twin.plan.stages[0].memory)
        costs.append(10**6 - twin.units_left)
    assert memories[0] - memories[1] > 6 * 4 * local.num_parameters()
    assert costs[1] < 0.7 * costs[0]
    read, names = base._remote.source.read, []
    base._remote.source.read = lambda name: names.append(name) or read(name)
    model.save_pretrained(tmp_path)
    assert any("lora_A" in name for name in names)
    assert not any("base_layer" in name for name in names)


def test_adapters_that_miners_cannot_build_are_traced(distribute, caplog):
    local, ids = adapted(target_modules=["q_proj"], layers_to_transform=[1]), tokens(2)
    model, _ = distribute(local, stages=2)
    assert "different adapters on self_attn.q_proj" in caplog.text
    (model(ids, labels=ids).loss + local(ids, labels=ids).loss).backward()
    assert_same_gradients(model, local)


def test_adapters_that_come_or_change_too_late_are_refused(distribute):
    base, _ = distribute(language_model("llama"), training=False)
    with pytest.raises(InputError, match="add them before it is first used"):
        with_adapters(base, task_type="CAUSAL_LM")
    model, _ = distribute(adapted())
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.enable_adapters(False)
    with pytest.raises(InputError, match="all of its adapters or with none"):
        model(tokens())
    layer.enable_adapters(True)
    layer.set_scale("default", 2)
    with pytest.raises(InputError, match="An adapter was added, removed or changed"):
        model(tokens())


def test_a_miner_takes_adapters_only_on_the_linear_layers_of_blocks():
    values, adapter = LANGUAGE.model_dump(), Adapter(name="default", rank=1, scale=1)
    values["modules"][0]["adapter"] = adapter
    with pytest.raises(ValueError, match="only the linear layers"):
        Language.model_validate(values)


@pytest.mark.parametrize("source", ["config", "adapters"])
def test_manual_seed_repeats_a_language_models_dropout(distribute, source):
    local = adapted(lora_dropout=0.5) if source == "adapters" else language_model(resid_pdrop=0.5)
    model, _ = distribute(local, stages=2, micro_batches=2)
    ids, found = tokens(1).expand(2, -1), []
    for seed in (5, 6, 5):
        torch.manual_seed(seed)
        found.append([model(ids).logits for _ in range(2)])
    assert_close(found[0], found[2], 0)
    for other in (found[0][1], found[1][0], found[0][0].flip(0)):
        assert not torch.equal(found[0][0], other)
    before = torch.get_rng_state()
    model.eval()(ids)
    assert torch.equal(before, torch.get_rng_state())
