"""Test the model card of a Hugging Face output."""

import json

import peft
import pytest
import transformers
from huggingface_hub import ModelCard

from node.poster.records.folder import Score
from node.poster.training.card import Outcome, model_card
from tests.compute.training.optimizer_cases import small_training
from tests.parties import named

FROM_HUB = {"huggingface": "org/base_1", "revision": "0" * 40, "columns": {}}
ADAPTERS = {"adapter_config.json": {"r": 8, "base_model_name_or_path": "/home/me/out/base"}}
IMAGES = {"preprocessor_config.json": {}}


def card_of(folder, settings, others=None, **metrics):
    files = {"preprocessing.json": settings, **(others or {})}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    curve = [Score(round=1, step=1, metrics={"loss": 0.5, **metrics}, is_kept=True)]
    training = small_training(30).model_copy(update={"batch_size": 8, "seed": 0})
    card = model_card(folder, files, Outcome(named("job"), training, 1, 1, curve))
    return card and ModelCard(card.decode())


@pytest.mark.parametrize("adapters", [{}, ADAPTERS])
@pytest.mark.parametrize(
    ("task", "others", "tag"),
    [
        ("chat", {}, "text-generation"),
        ("seq2seq", {}, "text-generation"),
        ("token-classification", {}, "token-classification"),
        ("regression", {}, "text-classification"),
        ("classification", IMAGES, "image-classification"),
        ("custom", {}, None),
    ],
)
def test_the_hub_reads_the_front_matter_and_the_loader_exists(
    tmp_path, task, others, tag, adapters
):
    card = card_of(tmp_path, FROM_HUB | {"task": task}, others | adapters)
    library = peft if adapters else transformers
    front = card.data.base_model, card.data.library_name, card.data.pipeline_tag
    assert front == ("org/base_1", library.__name__, tag)
    assert hasattr(library, card.text.split("model = ")[1].split(".")[0])
    assert "/home" not in card.content


@pytest.mark.parametrize("name", ["/home/me/secret", "models/secret"])
def test_a_local_base_is_not_named(tmp_path, name):
    card = card_of(tmp_path, FROM_HUB | {"huggingface": name, "revision": None})
    assert (card.data.base_model, "secret" in card.content) == (None, False)


def test_scores_stand_beside_their_baselines_and_names_stay_text(tmp_path):
    card = card_of(tmp_path, FROM_HUB, f1=0.75, baseline_f1=0.25, **{"<b>|![a](b)\n#": 1})
    assert "| f1 | 0.7500 | 0.2500 |" in card.text
    assert r"| \<b\>\|\!\[a\](b) # | 1.0000 |  |" in card.text


def test_any_other_model_gets_none(tmp_path):
    assert card_of(tmp_path, {"columns": {}}) is None
