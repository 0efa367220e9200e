"""Every kind of output folder gives, by the standard loaders, what its job scored.

Each check knows a text's or an image's class only by name, as a user does.
"""

import json
import math
import runpy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F

from node.poster.training.output import write_model
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow

CLASSES = ("login", "billing", "delivery")
WORDS = {"login": "key", "billing": "paid", "delivery": "box"}
STARS = {"login": 1, "billing": 3, "delivery": 5}
KINDS = [*CLASSES * 4, "login", "login"]
TEXTS = [f"{'so ' * (number % 4)}{WORDS[kind]}" for number, kind in enumerate(KINDS)]
URGENT = ["yes" if kind == "login" else "no" for kind in KINDS]
STORY = " ".join(TEXTS)
PIXELS = np.random.default_rng(0).integers(256, size=(len(KINDS), 8, 8, 3), dtype=np.uint8)
FEATURES = PIXELS[:, 0, :2, 0] * [1, 100]

TICKETS = {"path": "tickets.csv", "eval": "tickets.csv", "text": "body", "label": "kind"}
TABLE = {"path": "table.csv", "eval": "table.csv", "label": "kind", "ignore": ["stars"]}
IMAGES = {"path": "images", "eval": "images"}
PROSE = {"path": "story.txt", "eval": "story.txt", "context": 16}
FULL, LORA = pytest.param({}, id="full"), pytest.param({"lora": {}}, id="lora")

OWN_MODULES = """
from torch import nn

def table():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.head = nn.Embedding(256, 8), nn.Linear(8, 3)

    def forward(self, tokens, mask):
        return self.head((self.bytes(tokens) * mask[..., None]).sum(1))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for kind in ("distilbert", "roberta", "llama", "vit"):
        save_pretrained(kind, folder / kind, initializer_range=0.2)
        save_pretrained(kind, folder / f"{kind}-with-head", CLASSES, initializer_range=0.2)
    save_pretrained("llama", folder / "llama-bfloat16", dtype="bfloat16")
    tickets, table = ["body,kind,stars,urgent"], ["a,b,kind,stars"]
    for number, kind in enumerate(KINDS):
        tickets.append(f"{TEXTS[number]},{kind},{STARS[kind]},{URGENT[number]}")
        table.append(",".join(map(str, (*FEATURES[number], kind, STARS[kind]))))
        (folder / "images" / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).save(folder / "images" / kind / f"{number}.png")
    (folder / "tickets.csv").write_text("\n".join(tickets))
    (folder / "table.csv").write_text("\n".join(table))
    (folder / "story.txt").write_text(STORY)
    (folder / "own.py").write_text(OWN_MODULES)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(folder, settings_job, out):
    """Train a job, write its output folder and return its held-out scores."""

    def run(model, data, **changes):
        settings = {"steps": 4, "lr": 0.02, "batch_size": 7, "shards": 1, "balance": False}
        job = settings_job(folder, model=model, data=data, train=settings | changes)
        checkpoint = job.train()
        files = {name: job.write(content) for name, content in job.export(checkpoint).items()}
        write_model(out, files, job.blobs.__getitem__)
        scores = job.score(checkpoint)
        assert scores["loss"] != pytest.approx(job.score(job.first)["loss"], rel=1e-3)
        return scores

    with torch.no_grad():
        yield torch.enable_grad()(run)


def assert_classifies_as_scored(chances, scores):
    """`chances` has, for each example, the probability of each class by its name."""
    pairs = list(zip(chances, KINDS, strict=True))
    assert all(each.keys() == set(CLASSES) for each in chances)
    loss = -np.mean([math.log(each[kind]) for each, kind in pairs])
    accuracy = np.mean([max(each, key=each.get) == kind for each, kind in pairs])
    assert (loss, accuracy) == pytest.approx((scores["loss"], scores["accuracy"]), rel=1e-3)


def by_name(logits, names):
    return [
        {names[n]: chance for n, chance in enumerate(row)} for row in logits.softmax(1).tolist()
    ]


def piped(task, out, inputs, **options):
    answers = transformers.pipeline(task, str(out))(inputs, top_k=len(CLASSES), **options)
    return [{each["label"]: each["score"] for each in answer} for answer in answers]


def loaded(task, out):
    """Load the folder's model with each loader that takes such a folder."""
    auto = getattr(transformers, f"AutoModelFor{task}")
    yield auto.from_pretrained(out)
    if (out / "adapter_config.json").exists():
        yield getattr(peft, f"AutoPeftModelFor{task}", peft.AutoPeftModel).from_pretrained(out)
        base = peft.PeftConfig.from_pretrained(out).base_model_name_or_path
        yield peft.PeftModel.from_pretrained(auto.from_pretrained(base), out)
        adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(base), out)
        adapted.merge_and_unload().save_pretrained(out.with_name("merged"))
        yield auto.from_pretrained(out.with_name("merged"))


def tokenized(out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    return tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")


def rebuilt(out, source=None, function="build"):
    """Load the module and the description of its input from a folder that has no config."""
    module = runpy.run_path(str(source or out / "model.py"))[function]().eval()
    module.load_state_dict(load_file(out / "model.safetensors"))
    return module, json.loads((out / "preprocessing.json").read_text())


def standardised(x, described):
    scaling = described["normalization"]
    return (torch.tensor(x).float() - torch.tensor(scaling["mean"])) / torch.tensor(scaling["std"])


@pytest.mark.parametrize("how", [FULL, LORA])
@pytest.mark.parametrize("base", ["roberta", "distilbert-with-head", "llama", "llama-with-head"])
def test_a_text_classifier(train, out, base, how):
    scores = train({"huggingface": base, **how}, TICKETS)
    for size in (1, 5):
        assert_classifies_as_scored(
            piped("text-classification", out, TEXTS, batch_size=size), scores
        )
    for model in loaded("SequenceClassification", out):
        logits = model(**tokenized(out)).logits
        assert_classifies_as_scored(by_name(logits, model.config.id2label), scores)


def test_adapters_keep_the_class_order_of_a_head_and_need_no_copy_of_it(train, folder, out):
    scores = train({"huggingface": "distilbert-with-head", "lora": {}}, TICKETS, steps=80, lr=0.01)
    assert scores["accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(out))
    assert [answer["label"] for answer in classify(TEXTS)] == KINDS
    assert json.loads((out / "preprocessing.json").read_text())["classes"] == list(CLASSES)
    base = peft.PeftConfig.from_pretrained(out).base_model_name_or_path
    assert base == str(folder / "distilbert-with-head")
    assert not (out / "base").exists()


def test_adapters_with_a_new_head_can_be_moved_and_are_not_silently_skipped(train, out, tmp_path):
    scores = train({"huggingface": "distilbert", "lora": {}}, TICKETS)
    moved = shutil.move(out, tmp_path / "moved")
    assert_classifies_as_scored(piped("text-classification", moved, TEXTS), scores)
    (moved / "adapter_config.json").unlink()  # As `transformers` sees it where peft is missing.
    assert all(math.isnan(each["login"]) for each in piped("text-classification", moved, TEXTS))


@pytest.mark.parametrize(
    "model", [{"huggingface": "distilbert"}, {"huggingface": "llama-bfloat16", "lora": {}}]
)
def test_a_regression_gives_its_labels_own_values(train, out, model):
    scores = train(model | {"loss": "mse"}, TICKETS | {"label": "stars"}, steps=120)
    wanted = torch.tensor([float(STARS[kind]) for kind in KINDS])
    found = torch.tensor([each["stars"] for each in piped("text-classification", out, TEXTS)])
    assert found.round().tolist() == wanted.tolist()
    # The job's outputs are rounded by about 0.0001, however small their errors have become.
    error = F.mse_loss(found, wanted).sqrt().item()
    assert error == pytest.approx(math.sqrt(scores["loss"]), rel=5e-3, abs=1e-4)
    for each in loaded("SequenceClassification", out):
        torch.testing.assert_close(each(**tokenized(out)).logits[:, 0], found, rtol=0, atol=1e-4)


def test_one_logit_gives_the_chance_of_the_class_that_it_is_named_for(train, out):
    model = {"huggingface": "distilbert-with-head", "loss": "bce", "lora": {}}
    scores = train(model, TICKETS | {"label": "urgent"})
    wanted = torch.tensor([[float(answer == "yes")] for answer in URGENT])
    found = torch.tensor([[each["yes"]] for each in piped("text-classification", out, TEXTS)])
    assert F.binary_cross_entropy(found, wanted).item() == pytest.approx(scores["loss"], rel=1e-3)
    for each in loaded("SequenceClassification", out):
        loss = each(**tokenized(out), labels=wanted).loss.item()
        assert loss == pytest.approx(scores["loss"], rel=1e-3)


@pytest.mark.parametrize(
    "model",
    [{"huggingface": "llama-bfloat16"}, {"huggingface": "llama", "lora": {}}],
    ids=["full", "lora"],
)
def test_a_language_model_was_scored_on_the_tokens_that_a_prompt_gets(train, out, model):
    scores = train(model, PROSE)
    prompts = [STORY[start : start + 16] for start in range(0, len(STORY) - 15, 16)]
    writer = transformers.pipeline("text-generation", str(out))
    rows = writer.tokenizer(prompts, return_tensors="pt").input_ids
    assert rows[:, 0].unique().tolist() == [writer.tokenizer.bos_token_id]
    for each in (writer.model, *loaded("CausalLM", out)):
        assert each(rows, labels=rows).loss.item() == pytest.approx(scores["loss"], rel=1e-4)
        assert each.get_output_embeddings().weight is each.get_input_embeddings().weight
    (answer,) = writer(prompts[0], max_new_tokens=1, do_sample=False, return_tensors=True)
    likeliest = writer.model(rows[:1]).logits[0, -1].argmax().item()
    assert answer["generated_token_ids"] == [*rows[0].tolist(), likeliest]


@pytest.mark.parametrize(
    "model",
    [
        {"huggingface": "vit"},
        {"huggingface": "vit", "lora": {}},
        {"huggingface": "vit-with-head", "lora": {}},
    ],
    ids=["full", "lora", "lora-with-head"],
)
def test_an_image_classifier(train, out, model):
    scores, images = train(model, IMAGES), [Image.fromarray(each) for each in PIXELS]
    assert_classifies_as_scored(piped("image-classification", out, images), scores)
    x = transformers.AutoImageProcessor.from_pretrained(out)(images, return_tensors="pt")
    for each in loaded("ImageClassification", out):
        assert_classifies_as_scored(by_name(each(**x).logits, each.config.id2label), scores)


def test_a_module_of_ones_own_on_a_table(train, folder, out):
    scores = train({"factory": "own.py:table"}, TABLE | {"normalize": True})
    module, described = rebuilt(out, folder / "own.py", "table")
    assert described["features"] == ["a", "b"]
    logits = module(standardised(FEATURES, described))
    assert_classifies_as_scored(by_name(logits, described["classes"]), scores)


def test_a_module_of_ones_own_on_texts(train, folder, out):
    scores = train({"factory": "own.py:Reader"}, TICKETS)
    module, described = rebuilt(out, folder / "own.py", "Reader")
    tokens = torch.tensor([[*text.encode().ljust(described["context"], b"\0")] for text in TEXTS])
    assert_classifies_as_scored(by_name(module(tokens, tokens > 0), described["classes"]), scores)


@pytest.mark.parametrize(
    "model",
    [
        {"name": "mlp"},
        {"name": "cnn"},
        {"name": "resnet20"},
        {"name": "resnet50", "freeze": "layer*"},
    ],
    ids=lambda model: model["name"],
)
def test_a_builtin_classifier(train, out, model):
    data, x = (
        (TABLE, FEATURES) if model["name"] == "mlp" else (IMAGES, PIXELS.transpose(0, 3, 1, 2))
    )
    scores = train(model, data, lr=0.003, steps=2)
    module, described = rebuilt(out)
    logits = module(standardised(x, described))
    assert_classifies_as_scored(by_name(logits, described["classes"]), scores)
    assert scores["majority"] == KINDS.count("login") / len(KINDS)


def test_a_builtin_regression(train, out):
    scores = train({"name": "mlp", "loss": "mse"}, TABLE | {"label": "stars", "ignore": ["kind"]})
    module, described = rebuilt(out)
    wanted = torch.tensor([[float(STARS[kind])] for kind in KINDS])
    errors = module(standardised(FEATURES, described)) - wanted
    expected = errors.square().mean().item(), errors.abs().mean().item()
    assert (scores["loss"], scores["mae"]) == pytest.approx(expected, rel=1e-4)


def test_the_builtin_language_model(train, out):
    scores = train({"name": "gpt"}, PROSE, lr=0.001)
    module, described = rebuilt(out)
    context = described["context"]
    rows = torch.tensor([*f"{STORY}\n".encode()]).unfold(0, context + 1, context)
    logits, wanted = module(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()
    shares = wanted.bincount()[wanted] / len(wanted)
    assert scores == pytest.approx(
        {
            "loss": F.cross_entropy(logits, wanted).item(),
            "perplexity": F.cross_entropy(logits, wanted).exp().item(),
            "baseline_perplexity": (-shares.log().mean()).exp().item(),
            "accuracy": (logits.argmax(1) == wanted).float().mean().item(),
            "majority": wanted.bincount().max().item() / len(wanted),
        },
        rel=1e-4,
    )
