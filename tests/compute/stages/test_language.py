import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from market.base.errors import InputError
from market.compute.stages.calls import StageState
from market.compute.stages.frames import read_frame
from node.poster.stages.interface import FalseWork
from node.poster.stages.model import saving
from tensorbid.distributed import FalseWorkError
from tests.compute.stages.models import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    decode,
    language_model,
    tokens,
)
from tests.decoders import CONTEXT, tiny_llama

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]


@pytest.mark.parametrize("stages", [2, 3])
def test_tied_embeddings_train_as_on_one_machine(distribute, tmp_path, stages):
    local = language_model()
    local.save_pretrained(tmp_path)
    model, twin = distribute(tmp_path, stages=stages, micro_batches=2)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert set(model.placement.values()) == set(range(stages))
    # The key's bias has a true gradient of zero. A large eps keeps its rounding from making steps.
    ours = model.create_optimizer(torch.optim.AdamW, lr=1e-3, eps=1e-4)
    theirs = torch.optim.AdamW(local.parameters(), lr=1e-3, eps=1e-4)
    for step in range(20):
        ids = tokens(seed=step)
        for each, optimizer in ((model, ours), (local, theirs)):
            optimizer.zero_grad()
            each(ids, labels=ids).loss.backward()
            optimizer.step()
    assert not twin.actions("get")
    assert_same_gradients(model, local)
    assert_same_weights(model, local)
    assert_close(model(ids).logits, local(ids).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_reopened_stage_agrees_through_dropout_and_interleaved_requests(distribute, family):
    dropout = {"resid_pdrop": 0.3} if family == "gpt2" else {"attention_dropout": 0.3}
    local = language_model(family, num_hidden_layers=2, **dropout)
    model, twin = distribute(local, stages=2, micro_batches=2, replays=True)
    optimizer, ids = model.create_optimizer(), tokens(2)
    one, other = model.decoder().open(), model.decoder().open()
    one.extend([5])
    first = model(ids, labels=ids).loss
    other.extend([1, 2, 3])
    second = model(ids, labels=ids).loss
    assert first != second
    one.extend([6, 7])
    first.backward()
    one.close()
    second.backward()
    optimizer.step()
    other.extend([4])
    other.close()
    states = [read_frame(StageState, session.state())[0] for session in twin.sessions]
    assert not any(state.caches or state.tickets for state in states)


def test_a_long_prompt_goes_in_pieces_and_requests_share_the_replicas(distribute):
    local = language_model("llama").eval()
    model, twin = distribute(local, training=False, stages=2, replicas=2)
    prompt = tokens(1, 290)
    busy = model.decoder().open()
    assert_close(decode(model, prompt[0].tolist(), 289), local(prompt).logits[0, 288:], 1e-4)
    assert [(shard, call.past) for shard, call in twin.actions("extend")][::2] == [
        (2, 0), (2, 256), (2, 289)
    ]  # fmt: skip
    with pytest.raises(InputError, match="at most 300 tokens"):
        busy.extend([1] * 301)
    with pytest.raises(InputError, match="tokens 0 to 49, and was given 50"):
        busy.extend([50])
    twin.false_work.append(FalseWork(0, "0xcheat", range(1), "its replay differs"))
    with pytest.raises(FalseWorkError, match=r"0xcheat on stage 0 .* request 1\."):
        busy.extend([1])
    model.decoder().open().extend([1])


def test_inputs_that_a_stage_would_refuse_are_refused_first(distribute):
    model, twin = distribute(language_model(), stages=2)
    ids = tokens()
    for arguments, message in [
        ({"input_ids": ids[0]}, "rows by tokens"),
        ({"input_ids": ids.float()}, "integer tensor"),
        ({"input_ids": ids + 49}, "tokens 0 to 49"),
        ({"input_ids": ids, "labels": -ids}, "tokens 0 to 49"),
        ({"input_ids": ids, "attention_mask": ids[:1]}, r"attention_mask must be .* \(4, 7\)"),
        ({"input_ids": ids, "position_ids": ids + 299}, "from 0 to 299"),
        ({"input_ids": ids, "output_attentions": True}, "takes no output_attentions"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**arguments)
    assert not twin.calls


def test_a_prompt_of_vectors_is_tuned_through_frozen_stages(distribute):
    local = language_model().requires_grad_(False)
    model, _ = distribute(local, training=False, stages=2)
    prompts = [torch.full((2, 3, 16), 0.1).cumsum(-1).requires_grad_() for _ in range(2)]
    for each, prompt in zip((model, local), prompts, strict=True):
        each(inputs_embeds=prompt, logits_to_keep=1).logits.square().mean().backward()
    assert_close(prompts[0].grad, prompts[1].grad)


def test_a_folder_is_read_in_any_of_its_forms_and_saved_in_shards(
    distribute, tmp_path, monkeypatch
):
    local = language_model("llama", tie_word_embeddings=True).bfloat16()
    local.save_pretrained(tmp_path / "shards", max_shard_size=2000)
    local.config.save_pretrained(tmp_path / "pickled")
    torch.save(local.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    monkeypatch.setattr(saving, "FILE_ELEMENTS", 2000)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.safetensors").write_text("an earlier save")
    for form in ("shards", "pickled"):
        model, _ = distribute(str(tmp_path / form), stages=2)
        assert all(parameter.is_meta for parameter in model._remote.source.module.parameters())
        assert_same_weights(model, local.float(), 0)
    model(tokens(), labels=tokens()).loss.backward()
    model.create_optimizer().step()
    model.save_pretrained(tmp_path / "out")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert_same_weights(
        model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), 0
    )


def test_any_other_architecture_is_traced_without_loading_it(distribute, tmp_path):
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 50}
    config = transformers.DistilBertConfig(**sizes)
    transformers.DistilBertForMaskedLM(config).save_pretrained(tmp_path / "base")
    changes = {"architectures": ["DistilBertForSequenceClassification"], "num_labels": 3}
    model, _ = distribute(tmp_path / "base", stages=2, micro_batches=2, config=changes)
    model.save_pretrained(tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors")["classifier.weight"].shape == (3, 16)
    local = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    given = {
        "input_ids": tokens(),
        "attention_mask": tokens() > 9,
        "labels": torch.tensor([0, 1, 2, 0]),
    }
    found, expected = model.eval()(**given), local(**given)
    assert_close((found.loss, found.logits), (expected.loss, expected.logits))
    (found.loss + expected.loss).backward()
    assert_same_gradients(model, local)
    with pytest.raises(InputError, match="cannot generate"):
        model.decoder()


def test_files_that_do_not_fit_are_named(distribute, tmp_path):
    language_model().save_pretrained(tmp_path)
    for source, options, message in [
        (tmp_path / "absent", {}, "no folder"),
        (tmp_path / "model.safetensors", {}, "Give their module too"),
        (tmp_path, {"config": {"n_layer": 4}}, "no 'transformer.h.3.ln_1.weight'"),
        (tmp_path, {"config": {"n_lair": 4}}, "has no 'n_lair'"),
    ]:
        with pytest.raises(InputError, match=message):
            distribute(source, **options)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"Loading .* failed"):
        distribute(tmp_path)


def test_the_caches_get_the_spare_memory_and_no_more(distribute):
    module = tiny_llama()[0]
    model, twin = distribute(module, training=False, stages=1)
    assert model.decoder().room == 16 * CONTEXT
    offer = twin.plan.worker_memory + twin.plan.stages[0].memory - 1
    model, _ = distribute(module, training=False, offers=[offer] * 2)
    assert (model.decoder().room, set(model.placement.values())) == (8 * CONTEXT, {0})
    prompts = torch.full((9, CONTEXT - 2), 7)
    with pytest.raises(InputError, match="caches hold 1,024 tokens"):
        model.generate(prompts, max_new_tokens=1)
    assert torch.equal(
        model.generate(prompts[:8], max_new_tokens=2),
        module.generate(prompts[:8], max_new_tokens=2),
    )


@pytest.mark.parametrize(("training", "stops"), [(False, [0, 1]), (True, [0, 1, 0])])
def test_a_tied_head_costs_a_round_trip_only_while_it_is_trained(distribute, training, stops):
    local, prompt = language_model("llama", tie_word_embeddings=True).eval(), tokens(1)
    model, _ = distribute(local, stages=2, training=training, replays=True)
    assert_close(model.eval()(prompt).logits, local(prompt).logits)
    assert [stage for stage, _ in model._kind.route(last=1)] == stops
    found = model.generate(prompt, max_new_tokens=4)
    assert found.tolist() == local.generate(prompt, max_new_tokens=4).tolist()
