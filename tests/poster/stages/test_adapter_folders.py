"""A folder of adapters is served, and exported, with the predictions that `peft` gives it."""

import errno
import json
import shutil

import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import ModelCard
from PIL import Image

from market.base.errors import InputError
from market.base.files import NoRoomError
from node.poster.training.output import write_model
from node.poster.using.exporting import export_model
from tests.adapters import with_adapters
from tests.commands import Terminal
from tests.compute.stages.models import assert_close, tokens
from tests.compute.training.conftest import job_file, settings_job  # noqa: F401
from tests.decoders import TEMPLATE, tiny_llama
from tests.pretrained import END, byte_tokenizer, save_pretrained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]

CARD = """---
library_name: peft
base_model: some/model
base_model_relation: adapter
tags: [lora, peft, tensorbid, "base_model:adapter:some/model"]
---
# Café
"""
TEXTS = ["a key", "paid", "so a box", "key", "so paid", "box"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def merged(tmp_path):
    return tmp_path / "new" / "merged"


@pytest.fixture
def chat(tmp_path, out):
    """Save adapters whose base has no tokenizer, and return them."""
    model, tokenizer = tiny_llama()
    model.save_pretrained(tmp_path / "first")
    adapted = with_adapters(type(model).from_pretrained(tmp_path / "first"), task_type="CAUSAL_LM")
    adapted.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return adapted


def test_a_served_answer_follows_the_folders_template_and_ends_at_its_token(distribute, chat, out):
    tokenizer, messages = tiny_llama()[1], [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    written = chat.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :].tolist()
    transformers.GenerationConfig(eos_token_id=[0, written[-1]]).save_pretrained(out)
    model, _ = distribute(out, training=False, stages=2)
    assert_close(model(**prompt).logits, chat(**prompt).logits, 1e-4)
    url = f"{model.launch_api(port=0).url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        answer = client.chat.completions.create(model=str(out), messages=messages, temperature=0)
    text = tokenizer.decode(written[: written.index(written[-1])])
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, "stop")


def test_the_command_writes_a_folder_that_needs_no_peft(chat, out, merged, tmp_path):
    (out / "generation_config.json").write_text('{"eos_token_id": [0, 7], "temperature": 0.5}')
    (out / "preprocessing.json").write_text('{"classes": null}')
    (out / "receipt.json").write_text("{}")
    (out / "README.md").write_text(CARD, encoding="utf-8")
    answer = Terminal(tmp_path / "home").json("job", "export", out, "--merged", merged)
    names = "README.md chat_template.jinja config.json generation_config.json model.safetensors"
    names += " preprocessing.json tokenizer.json tokenizer_config.json"
    assert answer == {"out": str(merged), "merged": True, "files": names.split()}
    shutil.rmtree(tmp_path / "first")
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert_close(model(tokens()).logits, chat(tokens()).logits, 1e-4)
    assert model.generation_config.eos_token_id == [0, 7]
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == TEMPLATE
    card = ModelCard.load(merged / "README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "base_model": "some/model",
        "base_model_relation": "finetune",
        "tags": ["tensorbid"],
    }
    assert "# Café" in card.text
    again = export_model(merged, tmp_path / "copy")
    assert (again.merged, list(again.files)) == (False, answer["files"])
    for name in ("model.safetensors", "config.json", "README.md"):
        assert (tmp_path / "copy" / name).read_bytes() == (merged / name).read_bytes()


def test_a_jobs_classifier_is_found_in_its_own_base_after_a_move(
    settings_job,  # noqa: F811
    distribute,
    tmp_path,
    out,
    merged,
):
    save_pretrained("llama", tmp_path / "llama")
    rows = [f"{text},{'xyz'[number % 3]}" for number, text in enumerate(TEXTS)]
    (tmp_path / "texts.csv").write_text("\n".join(["body,kind", *rows]))
    job = settings_job(
        tmp_path,
        model={"huggingface": "llama", "lora": {}},
        data={"path": "texts.csv", "eval": "texts.csv", "text": "body", "label": "kind"},
        train={"steps": 3, "lr": 0.02, "batch_size": 6, "shards": 1},
    )
    checkpoint = job.train()
    write_model(out, {n: job.write(c) for n, c in job.export(checkpoint).items()}, job.blobs.get)
    moved = shutil.move(out, tmp_path / "moved")
    shutil.rmtree(tmp_path / "llama")
    export_model(moved, merged)
    found = transformers.pipeline("text-classification", str(merged))(TEXTS, top_k=3, batch_size=4)
    chances = [{each["label"]: each["score"] for each in answer} for answer in found]
    loss = -np.mean([np.log(each["xyz"[number % 3]]) for number, each in enumerate(chances)])
    assert loss == pytest.approx(job.score(checkpoint)["loss"], rel=1e-3)
    local = transformers.AutoModelForSequenceClassification.from_pretrained(merged)
    assert_close(distribute(moved, training=False)[0](tokens()).logits, local(tokens()).logits)


@pytest.mark.parametrize(
    ("kind", "task", "named", "classes"),
    [
        ("gpt2", "SequenceClassification", "SEQ_CLS", ["x", "y", "z"]),
        ("roberta", "SequenceClassification", "SEQ_CLS", None),
        ("distilbert", "TokenClassification", "TOKEN_CLS", ["O", "B", "I"]),
        ("vit", "ImageClassification", None, ["x", "y", "z"]),
    ],
)
def test_a_head_with_no_config_gets_the_jobs_classes(
    tmp_path, out, merged, kind, task, named, classes
):
    """The first release wrote such folders, which name no class of model either."""
    first, auto = (
        save_pretrained(kind, tmp_path / kind),
        getattr(transformers, f"AutoModelFor{task}"),
    )
    options = {"num_labels": 3 if classes else 1, "ignore_mismatched_sizes": True}
    if kind == "vit":
        processor = transformers.AutoImageProcessor.from_pretrained(first)
        inputs = [Image.effect_noise((9, 9), 50).convert("RGB")]
    else:
        processor, inputs, options["pad_token_id"] = byte_tokenizer(pad_token=END), TEXTS, 0
    model = auto.from_pretrained(first, **options)
    adapted = with_adapters(model, task_type=named, modules_to_save=["classifier"]).eval()
    adapted.save_pretrained(out)
    adapted.active_peft_config.save_pretrained(out)
    processor.save_pretrained(out)
    (out / "preprocessing.json").write_text(json.dumps({"classes": classes}))
    export_model(out, merged)
    plain = auto.from_pretrained(merged)
    padding = {} if kind == "vit" else {"padding": True}
    given = transformers.AutoProcessor.from_pretrained(merged)(
        inputs, return_tensors="pt", **padding
    )
    assert_close(plain(**given).logits, adapted(**given).logits)
    if classes:
        assert list(plain.config.id2label.values()) == classes
    else:
        assert plain.config.problem_type == "regression"


def test_sequence_to_sequence_adapters_take_the_tokenizer_of_their_base(tmp_path, out, merged):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=257, decoder_start_token_id=0)
    for part in (transformers.T5ForConditionalGeneration(config), byte_tokenizer()):
        part.save_pretrained(tmp_path / "t5")
    auto = transformers.AutoModelForSeq2SeqLM
    adapted = with_adapters(auto.from_pretrained(tmp_path / "t5"), task_type="SEQ_2_SEQ_LM").eval()
    adapted.save_pretrained(out)
    assert "tokenizer.json" in export_model(out, merged).files
    given = {"input_ids": tokens(), "labels": tokens(seed=1)}
    assert_close(auto.from_pretrained(merged)(**given).logits, adapted(**given).logits)


def test_an_adapted_head_is_merged_apart_from_the_embedding_that_it_was_tied_to(
    tmp_path, out, merged
):
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(save_pretrained("llama", tmp_path / "llama"))
    adapted = with_adapters(model, task_type="CAUSAL_LM", target_modules=["lm_head", "v_proj"])
    adapted.save_pretrained(out, save_embedding_layers=False)
    export_model(out, merged)
    assert_close(auto.from_pretrained(merged)(tokens()).logits, adapted(tokens()).logits)


def test_an_export_that_cannot_be_right_says_why_and_writes_nothing(chat, tmp_path, out, merged):
    config, ran = json.loads((out / "adapter_config.json").read_text()), tmp_path / "ran"
    (out / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    own_class = {"base_model_class": "Own", "parent_library": "own"}
    for changes, message in [
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "there is no folder .*gone"),
        ({"target_modules": ["q_proj"]}, "do not fit"),
        ({"peft_type": "PROMPT_TUNING"}, "not plain LoRA"),
        ({"megatron_config": {"a": 1}, "megatron_core": "own"}, "not plain LoRA"),
        ({"task_type": None, "auto_mapping": own_class}, "names no class"),
    ]:
        (out / "adapter_config.json").write_text(json.dumps(config | changes))
        with pytest.raises(InputError, match=message):
            export_model(out, merged)
    (out / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="already exists"):
        export_model(out, tmp_path / "first")
    (out / "adapter_model.safetensors").write_text("cut short")
    with pytest.raises(InputError, match=r"Loading .*out failed"):
        export_model(out, merged)
    (out / "adapter_config.json").unlink()
    with pytest.raises(InputError, match="holds no model"):
        export_model(out, merged)
    (out / "model.safetensors").touch()
    with pytest.raises(InputError, match="not a Hugging Face model"):
        export_model(out, merged)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["first", "out"]


def test_a_full_disk_leaves_no_part_of_an_export(chat, tmp_path, out, merged, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (out / "preprocessing.json").write_text("{}")
    monkeypatch.setattr(shutil, "copyfile", fail)
    with pytest.raises(NoRoomError, match="Free some space"):
        export_model(out, merged)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["first", "out"]
