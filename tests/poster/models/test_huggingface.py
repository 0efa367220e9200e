import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image

from market.base.errors import InputError
from node.poster.data.examples import Reading
from node.poster.models.heads import in_head_order
from node.poster.models.huggingface import Pretrained
from node.poster.models.processors import PretrainedImages
from tests.compute.training.conftest import examples_of
from tests.pretrained import byte_tokenizer, save_pretrained

pytestmark = pytest.mark.slow
SENTENCES = [(f"{'yes ' * n}{w}", w) for n in range(10) for w in ("cat", "dog", "emu")]
LABELLED = {"path": "texts.csv", "eval": "texts.csv", "text": "body", "label": "kind"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    for kind in ("gpt2", "distilbert", "roberta", "vit"):
        save_pretrained(kind, folder / kind)
    (folder / "texts.csv").write_text("body,kind\n" + "".join(f"{a},{b}\n" for a, b in SENTENCES))
    (folder / "story.txt").write_text(" ".join(text for text, _ in SENTENCES))
    for number in range(12):
        (place := folder / "images" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(20 + number, 30, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    return folder


@pytest.fixture
def prepared(folder, settings_job):
    def make(model, data, **train):
        settings = {"steps": 4, "lr": 0.01, "batch_size": 3, **train}
        context = {} if data["path"] == "images" else {"context": 48}
        return settings_job(folder, model=model, data=context | data, train=settings)

    return make


def trained(job, out):
    checkpoint = job.train()
    for name, content in job.export(checkpoint).items():
        (out / name).write_bytes(content)
    return job.score(checkpoint)["loss"]


def test_an_image_classifier_with_adapters_keeps_its_new_head(folder, prepared, tmp_path):
    job = prepared({"huggingface": "vit", "lora": {}}, {"path": "images", "eval": "images"})
    loss = trained(job, tmp_path)
    base = transformers.AutoModelForImageClassification.from_pretrained(
        folder / "vit", num_labels=3, ignore_mismatched_sizes=True
    )
    files = sorted(folder.glob("images/*/*.png"))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    x = processor([Image.open(file) for file in files], return_tensors="pt")
    y = torch.tensor(["abc".index(file.parent.name) for file in files])
    output = PeftModel.from_pretrained(base, tmp_path).eval()(**x, labels=y)
    assert output.loss.item() == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("kind", ["distilbert", "roberta"])
def test_adapters_on_a_text_classifier_keep_its_new_layers(folder, prepared, tmp_path, kind):
    job = prepared({"huggingface": kind, "lora": {"dropout": 0.1}}, LABELLED)
    assert sum("lora_A" in spec.name for spec in job.training.layout.weights) == 6
    loss = trained(job, tmp_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder / kind, num_labels=3
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    x = tokenizer([text for text, _ in SENTENCES], padding=True, return_tensors="pt")
    output = PeftModel.from_pretrained(base, tmp_path).eval()(**x, labels=torch.arange(30) % 3)
    assert output.loss.item() == pytest.approx(loss, rel=1e-4)


def test_a_whole_language_model_is_saved_with_its_ties(folder, prepared, tmp_path):
    job = prepared({"huggingface": "gpt2"}, {"path": "story.txt", "eval": "story.txt"})
    loss = trained(job, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        (folder / "story.txt").read_text()
    )
    rows = torch.tensor(tokens.input_ids).unfold(0, 49, 48)
    assert model(rows, labels=rows).loss.item() == pytest.approx(loss, rel=1e-4)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_only_adapters_travel_and_their_base_has_one_digest(prepared):
    story = {"path": "story.txt"}
    first = prepared({"huggingface": "gpt2", "lora": {"rank": 2, "targets": "c_attn"}}, story)
    pinned = {"huggingface": "gpt2", "lora": {}, "digest": first.prepared.model_digest}
    second = prepared(pinned, story | {"context": 20}, seed=1)
    assert first.prepared.parameters == 2 * (16 + 48)
    assert first.training.frozen[0].digest == second.training.frozen[0].digest


def test_by_default_the_last_word_of_a_long_text_is_read(settings_job, folder, tmp_path):
    rows = [f"{'so ' * 70}{mark},{name}\n" for mark, name in (("+", "good"), ("-", "bad"))]
    (tmp_path / "long.csv").write_text("body,kind\n" + "".join(rows * 4))
    (tmp_path / "longer.csv").write_text("body,kind\n" + "".join(f"so {row}" for row in rows))
    data = {"path": "long.csv", "eval": "longer.csv", "text": "body", "label": "kind"}
    train = {"steps": 30, "lr": 0.01, "batch_size": 4, "shards": 1, "balance": False}
    model = {"huggingface": save_pretrained("llama", tmp_path / "llama")}
    job = settings_job(tmp_path, model=model, data=data, train=train)
    assert job.prepared.description.truncated == 0
    assert job.score(job.train())["accuracy"] == 1


@pytest.mark.parametrize(("kind", "limit"), [("distilbert", 20), ("roberta", 19)])
def test_texts_are_cut_at_the_models_limit_and_counted(settings_job, folder, tmp_path, kind, limit):
    model = {"huggingface": save_pretrained(kind, tmp_path / kind, max_position_embeddings=20)}
    job = settings_job(folder, model=model, data=LABELLED | {"eval": None}, train={"steps": 1})
    assert job.prepared.description.truncated == sum(len(text) > limit for text, _ in SENTENCES)
    trained(job, tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == limit


def test_a_language_model_stops_at_the_token_that_ended_its_documents(prepared, tmp_path):
    model = {"huggingface": save_pretrained("llama", tmp_path / "llama", eos_token_id=7)}
    trained(prepared(model, {"path": "story.txt"}), tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [7, 0]


def test_an_image_processor_is_followed_however_it_scales(folder):
    processor = transformers.EfficientNetImageProcessorPil(
        size={"height": 8, "width": 8}, rescale_offset=True, include_top=True
    )
    images, image = PretrainedImages(processor), Image.open(folder / "images" / "a" / "0.png")
    mean, std = images.scaling
    wanted = processor(image, return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose((images.resize(image) - mean) / std, wanted, atol=1e-4)


def test_a_model_that_reads_its_padding_is_refused(prepared, tmp_path):
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.5}
    config = transformers.XLNetConfig(vocab_size=257, **sizes)
    transformers.XLNetForSequenceClassification(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="otherwise when it is padded"):
        prepared({"huggingface": str(tmp_path)}, LABELLED)


def test_a_tokenizer_gives_no_inputs_that_the_job_did_not_train_with(prepared, tmp_path):
    model = {"huggingface": save_pretrained("gpt2", tmp_path / "gpt2")}
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    byte_tokenizer(model_input_names=inputs).save_pretrained(tmp_path / "gpt2")
    loss = trained(prepared(model, LABELLED), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    x = tokenizer([text for text, _ in SENTENCES], padding=True, return_tensors="pt")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert loaded(**x, labels=torch.arange(30) % 3).loss.item() == pytest.approx(loss, rel=1e-4)


def test_layers_that_a_checkpoint_lacks_are_named(prepared, tmp_path, caplog):
    model = {"huggingface": save_pretrained("distilbert", tmp_path)}
    transformers.AutoConfig.from_pretrained(tmp_path, n_layers=2).save_pretrained(tmp_path)
    prepared(model, LABELLED)
    assert "no weights for 'distilbert.transformer.layer.1." in caplog.text


def test_a_classifier_goes_on_from_its_adapters_and_their_own_base(prepared, tmp_path):
    scores = prepared({"huggingface": "distilbert", "lora": {}}, LABELLED).write_output(tmp_path)
    second = prepared({"huggingface": str(tmp_path)}, LABELLED)
    assert second.score(second.first) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("outputs", "order"),
    [
        (["emu", "cat", "dog"], ["emu", "cat", "dog"]),
        (["EMU", "Cat", "Dog"], ["emu", "cat", "dog"]),
        (["fox", "owl", "cat"], ["dog", "emu", "cat"]),
        (["emu", "dog"], ["cat", "dog", "emu"]),
    ],
)
def test_classes_keep_the_outputs_that_a_head_has_for_them(outputs, order):
    examples = replace(examples_of(y=np.array([2, 0, 1])), classes=("cat", "dog", "emu"))
    ordered = in_head_order(examples, transformers.BertConfig(id2label=dict(enumerate(outputs))))
    assert list(ordered.classes) == order
    assert [order[number] for number in next(ordered.blocks())["y"]] == ["emu", "cat", "dog"]


def test_a_name_is_pinned_to_a_commit(folder, job_file):
    job = job_file(folder, model={"huggingface": "distilbert/distilgpt2"}, data={"path": "x.txt"})
    assert Pretrained(job, Reading()).revision == "2290a62682d06624634c1f46a6ad5be0f47f38aa"


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"huggingface": "./absent"}, LABELLED, "There is no folder"),
        ({"huggingface": "images"}, LABELLED, "Loading .*images failed"),
        ({"huggingface": "distilbert"}, {"path": "story.txt"}, "name both columns"),
        ({"huggingface": "vit"}, {"path": "story.txt"}, "one folder a class"),
        ({"huggingface": "gpt2"}, {"path": "story.txt", "context": 5000}, "at most 1024 tokens"),
        ({"huggingface": "gpt2", "lora": {"targets": "q"}}, {"path": "story.txt"}, "lora.targets"),
        ({"huggingface": "gpt2", "digest": "0x" + "0" * 64}, LABELLED, "weights have changed"),
    ],
)
def test_a_misfit_names_the_fix(prepared, model, data, message):
    with pytest.raises(InputError, match=message):
        prepared(model, data)


def test_a_model_that_brings_code_is_refused_and_the_code_is_not_run(prepared, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="needs its own code"):
        prepared({"huggingface": str(tmp_path)}, LABELLED)
    assert not (tmp_path / "ran").exists()
