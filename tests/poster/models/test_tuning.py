"""Each fine-tuning task goes from its files to an output that the standard loaders open."""

import json
import math
import random

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.nn import functional as F

from market.base.blobs import digest_of
from market.base.errors import InputError
from market.compute.training.metrics import entities
from node.poster.models import open_job
from tests.predicting import predict
from tests.pretrained import CHATML, save_pretrained

pytestmark = pytest.mark.slow
FULL, LORA = pytest.param({}, id="full"), pytest.param({"lora": {}}, id="lora")

DRAW = random.Random(0)
PAIRS = [(f"{n} {'so ' * DRAW.randrange(9)}what?", f"It is {n}{'!' * (n % 7)}") for n in range(30)]
SENTENCES = [["Ann", "Lee", "met", "Bo"][n % 2 :] + ["here"] * (n % 3) for n in range(12)]
TAGS = [["B-PER", "I-PER", "O", "B-PER"] + ["O"] * (n % 3) for n in range(12)]
TAGS = [tags if n % 2 == 0 else ["B-PER", *tags[2:]] for n, tags in enumerate(TAGS)]


def chat(question, answer=None):
    answered = [{"role": "assistant", "content": answer}] if answer else []
    return [{"role": "user", "content": question}, *answered]


def write_lines(path, objects):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    for kind in ("llama", "openai-gpt", "gemma3", "llava"):
        save_pretrained(kind, folder / kind, chat_template=CHATML, dtype="bfloat16")
    for kind in ("gpt2", "t5", "distilbert"):
        save_pretrained(kind, folder / kind)
    write_lines(folder / "chat.jsonl", ({"messages": chat(*pair)} for pair in PAIRS))
    write_lines(folder / "texts.jsonl", ({"source": q, "target": a} for q, a in PAIRS))
    pairs = ({"prompt": chat(q), "chosen": chat(q, a)[1:], "rejected": "No."} for q, a in PAIRS)
    write_lines(folder / "pairs.jsonl", pairs)
    tagged = zip(SENTENCES, TAGS, strict=True)
    write_lines(folder / "tags.jsonl", ({"tokens": words, "ner_tags": t} for words, t in tagged))
    return folder


@pytest.fixture
def prepared(folder, settings_job):
    def prepare(kind, path, model=None, data=None, **train):
        model = {"huggingface": str(kind), **(model or {})}
        data = {"path": str(path), "eval": str(path)} | (data or {})
        train = {"steps": 4, "lr": 0.02, "batch_size": 4, "shards": 1, "balance": False} | train
        data = {key: value for key, value in data.items() if value is not None}
        return settings_job(folder, model=model, data=data, train=train)

    return prepare


def finish(job, out):
    scores = job.write_output(out)
    assert scores["loss"] < job.score(job.first)["loss"]
    return scores


def opened(head, out):
    yield getattr(transformers, f"AutoModelFor{head}").from_pretrained(out, dtype="float32")
    if (out / "adapter_config.json").exists():
        kind = getattr(peft, f"AutoPeftModelFor{head}", peft.AutoPeftModel)
        yield kind.from_pretrained(out, dtype="float32")


@torch.no_grad()
def surprise(model, tokenizer, question, answer):
    """Return the loss on each token of one answer, which is alone in its batch."""
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
    end = "<|im_end|>" if "im_end" in tokenizer.chat_template else tokenizer.eos_token
    tokens = torch.tensor([prompt + tokenizer.encode(answer + end, add_special_tokens=False)])
    logits = model(input_ids=tokens).logits[0, len(prompt) - 1 : -1]
    return F.cross_entropy(logits, tokens[0, len(prompt) :], reduction="none")


@pytest.mark.parametrize(
    ("kind", "head", "model", "is_packed"),
    [
        ("llama", "CausalLM", {"lora": {}}, True),
        ("gpt2", "CausalLM", {}, True),
        ("openai-gpt", "CausalLM", {}, False),
        ("gemma3", "ImageTextToText", {"lora": {}}, True),
        ("llava", "ImageTextToText", {}, True),
    ],
)
def test_a_chat_job_scores_each_answer_as_if_it_were_alone(
    prepared, tmp_path, kind, head, model, is_packed
):
    job = prepared(kind, "chat.jsonl", model)
    described, scores = job.prepared.description, finish(job, tmp_path)
    assert (described.task, job.prepared.examples, described.held_out) == ("chat", 30, 30)
    assert (described.real_tokens > 0.85) == is_packed
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    end = tokenizer.eos_token if kind == "gpt2" else "<|im_end|>"
    assert described.example["label"] == PAIRS[0][1] + end
    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert tokenizer.convert_tokens_to_ids(end) in np.ravel(stops)
    for loaded in opened(head, tmp_path):
        losses = torch.cat([surprise(loaded, tokenizer, *pair) for pair in PAIRS])
        assert losses.mean().item() == pytest.approx(scores["loss"], rel=1e-3)

    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template(chat("Why?"), **options)
    written = loaded.generate(**prompt, max_new_tokens=5)[0, prompt.input_ids.shape[1] :]
    answer = tokenizer.decode(written).removesuffix(end).strip()
    asked = [
        {"messages": chat("Why?", answer or ".")},
        {"messages": chat("Why?")},
        {"Prompt": "Why?"},
    ]
    write_lines(tmp_path / "asked.jsonl", [*asked, {"question": "Why?", "answer": "Other."}])
    rows, done = predict(tmp_path, tmp_path / "asked.jsonl", "p.jsonl", max_tokens=5)
    assert rows == [{"prediction": answer}] * 4
    assert (done.scored, done.metrics) == (2, {"exact_match": 0.5 if answer else 0})


@pytest.mark.parametrize(("kind", "model"), [("llama", {"lora": {}}), ("openai-gpt", {})])
def test_a_preference_job_gives_the_loss_of_dpo(prepared, folder, tmp_path, kind, model):
    job = prepared(kind, "pairs.jsonl", model, lr=0.002, beta=0.2)
    assert job.prepared.description.task == "preference"
    assert job.score(job.first)["loss"] == pytest.approx(math.log(2), rel=1e-3)
    scores = finish(job, tmp_path)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tuned, start = (next(opened("CausalLM", each)) for each in (tmp_path, folder / kind))

    def gain(*pair):
        return (surprise(start, tokenizer, *pair) - surprise(tuned, tokenizer, *pair)).sum()

    margins = torch.stack([gain(q, a) - gain(q, "No.") for q, a in PAIRS])
    assert -F.logsigmoid(0.2 * margins).mean().item() == pytest.approx(scores["loss"], rel=5e-3)
    assert scores["accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize("model", [FULL, LORA])
def test_a_seq2seq_job(prepared, tmp_path, model):
    job = prepared("t5", "texts.jsonl", model)
    scores = finish(job, tmp_path)
    assert job.prepared.description.task == "seq2seq"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sources, targets = map(list, zip(*PAIRS, strict=True))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    is_real = tokenizer(targets, padding=True, return_tensors="pt")["attention_mask"] == 1
    batch["labels"] = batch["labels"].where(is_real, -100)
    for loaded in opened("Seq2SeqLM", tmp_path):
        assert loaded(**batch).loss.item() == pytest.approx(scores["loss"], rel=1e-3)
    written = loaded.generate(**tokenizer("Why?", return_tensors="pt"), max_new_tokens=5)[0]
    (tmp_path / "asked.txt").write_text("\nWhy?\r\n")
    rows, _ = predict(tmp_path, tmp_path / "asked.txt", "p.jsonl", max_tokens=5)
    assert rows == [{"prediction": tokenizer.decode(written, skip_special_tokens=True).strip()}]


@pytest.mark.parametrize("model", [FULL, LORA])
def test_a_job_that_labels_tokens(prepared, folder, tmp_path, model):
    job = prepared("distilbert", "tags.jsonl", model, steps=12)
    scores, described = finish(job, tmp_path), job.prepared.description
    assert (described.task, described.classes) == ("token-classification", ("B-PER", "I-PER", "O"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for loaded in opened("TokenClassification", tmp_path):
        losses, wanted, found = [], set(), set()
        for number, (words, tags) in enumerate(zip(SENTENCES, TAGS, strict=True)):
            encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
            firsts = [encoded.word_ids().index(word) for word in range(len(words))]
            logits = loaded(**encoded).logits[0, firsts].detach()
            true = torch.tensor([loaded.config.label2id[tag] for tag in tags])
            losses += F.cross_entropy(logits, true, reduction="none").tolist()
            named = [loaded.config.id2label[each] for each in logits.argmax(1).tolist()]
            wanted |= {(number, *each) for each in entities(tags)}
            found |= {(number, *each) for each in entities(named)}
        f1 = 2 * len(wanted & found) / (len(wanted) + len(found))
        assert (np.mean(losses), f1) == pytest.approx((scores["loss"], scores["f1"]), rel=2e-3)
    assert transformers.pipeline("token-classification", str(tmp_path))("Ann met Bo")
    rows, done = predict(tmp_path, folder / "tags.jsonl")
    assert rows[-1] == {"words": " ".join(words), "prediction": " ".join(named)}
    assert done.metrics == pytest.approx(scores, rel=2e-3)


def test_every_way_to_save_the_same_chats_gives_the_same_job(folder, job_file, tmp_path):
    def turns(question, answer):
        return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]

    write_lines(tmp_path / "share.jsonl", ({"conversations": turns(*pair)} for pair in PAIRS))
    alpaca = [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca, indent=1), encoding="utf-16")
    halves = ({"prompt": chat(q), "completion": chat(q, a)[1:]} for q, a in PAIRS)
    write_lines(tmp_path / "halves", halves)
    pq.write_table(pa.table({"messages": [chat(*p) for p in PAIRS]}), tmp_path / "chat.parquet")
    (tmp_path / "qa.csv").write_text("Question;Answer\n" + "\n".join(map(";".join, PAIRS)))
    (tmp_path / "spaced.csv").write_text("question, answer\n" + "\n".join(map(", ".join, PAIRS)))
    (tmp_path / "named.tsv").write_text("ask\treply\n" + "\n".join(map("\t".join, PAIRS)))

    def digest(path, **data):
        model, data = {"huggingface": str(folder / "llama")}, {"path": str(path), **data}
        with open_job(job_file(folder, model=model, data=data), digest_of, tmp_path) as opened:
            return opened[1].source.digest()

    names = ("share.jsonl", "alpaca.json", "halves", "chat.parquet", "qa.csv", "spaced.csv")
    digests = {digest(tmp_path / name) for name in names}
    digests.add(digest(tmp_path / "named.tsv", text="ask", label="reply"))
    assert digests == {digest(folder / "chat.jsonl")}


def test_every_faulty_example_is_reported_in_one_run(prepared, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]}
    lines = [
        {"messages": chat("a", "b")},
        {"messages": chat("a")},
        {"messages": [{"role": "narrator", "content": "a"}]},
        {"messages": chat("c")},
        {"text": "a"},
        {"messages": [*chat("a"), call]},
        {"messages": [{"role": "user", "text": "a"}, *chat("a", "b")]},
    ]
    write_lines(tmp_path / "bad.jsonl", lines)
    with pytest.raises(InputError) as raised:
        prepared("llama", tmp_path / "bad.jsonl")
    faults = str(raised.value).splitlines()
    assert len(faults) == 5
    assert "Line 2 and 1 more: No message is the assistant's" in faults[0]
    assert faults[1].startswith("Line 3: The role 'narrator' is unknown")
    assert faults[2].startswith("Line 5: This example has only 'text'")
    assert faults[3].startswith("Line 6: The chat template leaves out tool calls")
    assert faults[4].startswith('Line 7: A message of the user has no "content"')


def test_cut_examples_are_counted_and_those_with_no_answer_left_are_left_out(prepared):
    described = prepared("gpt2", "chat.jsonl", data={"context": 44}).prepared.description
    lengths = [(len(f"User:\n{q}\n\nAssistant:\n"), len(a) + 1) for q, a in PAIRS]
    assert described.truncated == 2 * sum(sum(each) > 44 for each in lengths)
    empty = sum(prompt >= 44 for prompt, _ in lengths)
    assert described.left_out == {f"{empty} examples": "nothing to learn in 44 tokens"}


@pytest.mark.parametrize(
    ("kind", "path", "changes", "message"),
    [
        ("distilbert", "chat.jsonl", {}, "task is chat, and .* is no causal language model"),
        ("t5", "pairs.jsonl", {}, "task is preference"),
        ("llama", "chat.jsonl", {"beta": 1}, "beta is only for preference pairs"),
        ("llama", "chat.jsonl", {"data": {"context": 4}}, r"Raise \[data\] context"),
        ("llama", "chat.jsonl", {"shards": 31}, "too few examples"),
    ],
)
def test_a_misfit_names_the_fix(prepared, kind, path, changes, message):
    with pytest.raises(InputError, match=message):
        prepared(kind, path, **changes)


def test_a_job_goes_on_from_its_adapters_with_the_same_examples_held_out(prepared, tmp_path):
    first = prepared("llama", "chat.jsonl", {"lora": {"rank": 4}}, {"eval": None})
    scores = finish(first, tmp_path)
    for kind, model in (("llama", {"lora": {"rank": 4}, "weights": str(tmp_path)}), (tmp_path, {})):
        second = prepared(kind, "chat.jsonl", model, {"eval": None}, steps=400)
        assert second.score(second.first) == pytest.approx(scores)
        assert second.training.seed != first.training.seed
        assert second.prepared.model_digest != first.prepared.model_digest
    with pytest.raises(InputError, match="differ from this job's"):
        prepared("llama", "chat.jsonl", {"lora": {"rank": 2}, "weights": str(tmp_path)})
