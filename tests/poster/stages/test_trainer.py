"""`transformers.Trainer` trains, scores, saves and resumes a distributed model as a local one."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from tests.adapters import with_adapters
from tests.compute.stages.models import (
    assert_close,
    assert_same_weights,
    distance,
    language_model,
    rows,
    tokens,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]

TEXTS = [
    {"input_ids": ids, "labels": ids.masked_fill(torch.arange(7) < n % 5, -100), "source": "notes"}
    for n, ids in enumerate(tokens(16))
]


@pytest.fixture(autouse=True)
def _no_pinned_memory_warning(recwarn):
    """By default `Trainer` pins memory, and torch warns that there is no accelerator."""


def trainer_of(model, folder, examples=TEXTS, optimizer=None, **options):
    arguments = transformers.TrainingArguments(folder, **options)
    optimizers = (optimizer, None)
    return transformers.Trainer(model, arguments, None, examples, examples, optimizers=optimizers)


def trained(model, folder, examples=TEXTS, **options):
    """Return the training loss and the held-out loss. The final save is in `folder`."""
    trainer = trainer_of(model, folder, examples, **options)
    losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    trainer.save_model()
    return losses


def moved(state, first):
    return {key: tensor - first[key] for key, tensor in state.items()}


def llama(folder):
    language_model("llama", tie_word_embeddings=True, num_hidden_layers=2).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_default_arguments_train_score_and_save_a_tied_model(distribute, tmp_path):
    local = llama(tmp_path / "first")
    model, twin = distribute(tmp_path / "first", stages=2)
    first, losses = copy.deepcopy(local.state_dict()), trained(model, tmp_path / "ours")
    assert losses == pytest.approx(trained(local, tmp_path / "theirs"), rel=1e-5)
    assert len(twin.actions("step")) == 2 * 6
    assert not twin.actions("put")
    for folder in (tmp_path / "ours", tmp_path / "ours" / "checkpoint-6"):
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert saved.lm_head.weight is saved.model.embed_tokens.weight
        assert distance(moved(saved.state_dict(), first), moved(local.state_dict(), first)) < 0.01


@pytest.mark.parametrize("kind", ["usual", "given", "unfused", "adapters"])
def test_a_run_with_dropout_resumes_from_its_checkpoint_to_the_same_bits(
    distribute, tmp_path, kind
):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01}
    options |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    local, states = language_model(resid_pdrop=0.2, num_hidden_layers=1), []
    if kind == "unfused":
        options |= {"optim": "adamw_torch", "activation_checkpointing": True}
    if kind == "adapters":
        local = with_adapters(local, task_type="CAUSAL_LM", lora_dropout=0.2)
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        model, twin = distribute(local, stages=2, micro_batches=1)
        optimizer = model.create_optimizer(lr=0.01) if kind == "given" else None
        trainer_of(model, tmp_path, optimizer=optimizer, **options).train(checkpoint)
        states.append(model.state_dict())
        assert bool(twin.actions("step")) == (kind != "unfused")
    assert distance(states[0], local.state_dict()) > 1e-3
    assert_close(*states, 0)


@pytest.mark.parametrize("order", ["adapters first", "adapters last"])
def test_adapters_alone_are_trained_and_saved(distribute, tmp_path, order):
    local = with_adapters(llama(tmp_path / "first"), task_type="CAUSAL_LM")
    if order == "adapters first":
        model, twin = distribute(local, stages=2)
    else:
        base, twin = distribute(tmp_path / "first", stages=2)
        model = with_adapters(base, task_type="CAUSAL_LM")
    first = copy.deepcopy(peft.get_peft_model_state_dict(local))
    options = {"learning_rate": 0.01, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    options |= {"save_strategy": "epoch", "load_best_model_at_end": True}
    losses = trained(model, tmp_path / "ours", **options)
    assert losses == pytest.approx(trained(local, tmp_path / "theirs", **options), rel=1e-4)
    ours, theirs = (
        load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "theirs")
    )
    assert distance(moved(ours, first), moved(theirs, first)) < 0.01
    assert not list((tmp_path / "ours").rglob("model*"))
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_close(saved(tokens()).logits, model.eval()(tokens()).logits, 1e-4)
    moves = [piece for _, get in twin.actions("get") for piece in get.pieces]
    assert max(piece.size for piece in moves) == max(map(torch.numel, ours.values()))


def test_a_traced_classifier_gets_adapters_and_a_head_of_its_own(distribute, tmp_path):
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 50}
    sizes |= {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.3)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "first")
    auto = transformers.AutoModelForSequenceClassification
    bases = auto.from_pretrained(tmp_path / "first"), distribute(tmp_path / "first", stages=2)[0]
    local, model = (with_adapters(each, task_type="SEQ_CLS") for each in bases)
    examples = [{"input_ids": ids, "label": n % 2} for n, ids in enumerate(tokens(8))]
    losses = trained(model, tmp_path / "ours", examples, learning_rate=0.01)
    expected = trained(local, tmp_path / "theirs", examples, learning_rate=0.01)
    assert losses == pytest.approx(expected, rel=1e-4)
    saved = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    assert_close(saved(tokens()).logits, local.eval()(tokens()).logits, 1e-4)


def test_an_encoder_and_a_decoder_train_as_on_one_machine(distribute, tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0)
    torch.manual_seed(0)
    local = transformers.T5ForConditionalGeneration(config)
    losses = trained(distribute(local, stages=2)[0], tmp_path / "ours", TEXTS[:8])
    assert losses == pytest.approx(trained(local, tmp_path / "theirs", TEXTS[:8]), rel=1e-5)
    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "ours")
    assert_same_weights(saved, local)


def test_a_model_that_only_answers_is_scored_and_says_why_it_cannot_learn(distribute, tmp_path):
    local = language_model(num_hidden_layers=1)
    trainer = trainer_of(distribute(local, training=False)[0], tmp_path)
    expected = trainer_of(local, tmp_path).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.warns(UserWarning, match="Pass training=True"), pytest.raises(RuntimeError):
        trainer.train()


def test_a_fused_adamw_keeps_its_closure_its_schedule_and_its_state(distribute):
    local, (x, y), found = Labelled(6, 3), rows(), []
    model, twin = distribute(local)

    def loss_of(each):
        each.zero_grad()
        (loss := each(x, y)["loss"]).backward()
        return loss

    for each in (model, local):
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.1, fused=True)
        schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for number in range(4):
            losses.append(optimizer.step(partial(loss_of, each)))
            schedule.step()
            if number == 0:
                early = copy.deepcopy(optimizer.state_dict())
            if number == 2:
                optimizer.load_state_dict(early)
        found.append((losses, optimizer.state_dict()["state"]))
    assert_close(*found)
    assert_same_weights(model, local)
    assert len(twin.actions("step")) == 4


class Labelled(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def test_a_module_of_ones_own_is_given_the_columns_that_it_names(distribute, tmp_path):
    local = Labelled(6, 3)
    examples = [{"x": x, "labels": y, "id": 7} for x, y in zip(*rows(), strict=True)]
    model, _ = distribute(local)
    losses = trained(model, tmp_path / "ours", examples, learning_rate=0.1)
    assert losses == pytest.approx(trained(local, tmp_path, examples, learning_rate=0.1), rel=1e-5)
    assert_same_weights(model, local)
    assert_close(load_file(tmp_path / "ours" / "model.safetensors"), local.state_dict())
