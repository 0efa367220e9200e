"""Load models from a small server on loopback that answers as the Hugging Face hub does."""

import pytest
import torch
import transformers
from huggingface_hub import constants

from market.base.blobs import digest_of
from market.base.errors import InputError
from market.compute.training.frozen import read_frozen
from market.protocol.published import Published
from node.poster.training.output import write_model
from tests.hubs import NEW, OLD, TOKEN, open_hub
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_pretrained("llama", tmp_path / NEW)
    save_pretrained("llama", tmp_path / OLD, initializer_range=0.4)
    (tmp_path / "story.txt").write_text("to be or not to be, " * 4)
    with open_hub(tmp_path) as server:
        url = server.url
        # The library reads its environment once, when it is imported.
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        monkeypatch.setenv("HF_TOKEN", "")
        yield url


@pytest.fixture
def prepared(hub, settings_job, tmp_path):
    data = {"path": "story.txt", "eval": "story.txt", "context": 20}
    train = {"steps": 2, "batch_size": 2, "balance": False}
    return lambda **model: settings_job(tmp_path, model=model, data=data, train=train)


def test_a_gated_model_says_how_to_get_access_and_that_works(hub, prepared, monkeypatch):
    for token in ("", "hf_not_accepted"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(InputError) as refusal:
            prepared(huggingface="acme/gated")
        assert "is a gated model, and this machine has no access to it" in str(refusal.value)
        assert f"{hub}/acme/gated, and then run `hf auth login`, or set HF_TOKEN" in str(
            refusal.value
        )
        assert "own code" not in str(refusal.value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert prepared(huggingface="acme/gated").prepared.parameters


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"huggingface": "acme/opn"}, "no model of that name. Check the spelling"),
        ({"huggingface": "mlp"}, "If you meant a built-in model"),
        ({"huggingface": "acme/open", "revision": "v2"}, "no such branch, tag or commit"),
    ],
)
def test_what_the_hub_lacks_is_named(prepared, model, message):
    with pytest.raises(InputError, match=message):
        prepared(**model)


def test_offline_mode_is_named_as_the_cause(prepared, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE forbids"):
        prepared(huggingface="acme/open")


@pytest.mark.parametrize(("revision", "has_base"), [("v1", True), (NEW, False)])
def test_a_pipeline_puts_adapters_on_the_revision_that_they_were_trained_on(
    prepared, tmp_path, revision, has_base
):
    job, out = prepared(huggingface="acme/open", revision=revision, lora={}), tmp_path / "out"
    files = {name: job.write(content) for name, content in job.export(job.first).items()}
    write_model(out, files, job.blobs.__getitem__)
    writer = transformers.pipeline("text-generation", str(out))
    row = torch.tensor([writer.tokenizer("to be or not to be, ").input_ids])
    loss = writer.model(row, labels=row).loss.item()
    assert loss == pytest.approx(job.score(job.first)["loss"], rel=1e-4)
    assert (out / "base").exists() == has_base


def stored_as_bfloat16(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return (folder / "model.safetensors").read_bytes()


def test_a_published_base_is_the_hubs_own_file_and_trains_as_a_local_one(prepared, tmp_path):
    file = stored_as_bfloat16(tmp_path / NEW)
    public, local = (prepared(huggingface=name, lora={}) for name in ("acme/open", NEW))
    files = Published.decode(public.blobs[public.prepared.published]).files
    assert {blob: each.path for blob, each in files.items()} == {
        digest_of(file): f"acme/open/resolve/{NEW}/model.safetensors"
    }
    own = [public.blobs[each.digest] for each in public.training.frozen if not each.keys]
    assert sum(map(len, own)) < len(file) / 10
    assert local.prepared.published is None
    assert len(local.blobs[local.training.frozen[0].digest]) < 1.05 * len(file)
    assert public.train() == local.train()


def test_a_model_that_trains_whole_takes_nothing_from_the_hub(prepared):
    assert prepared(huggingface="acme/open").prepared.published is None


def test_a_base_of_eight_bits_is_smaller_and_its_adapters_fit_the_stored_one(prepared, tmp_path):
    stored_as_bfloat16(tmp_path / NEW)
    stored, rounded = (prepared(huggingface="acme/open", lora={}, base_bits=n) for n in (None, 8))
    assert rounded.training.layout == stored.training.layout
    frozen = read_frozen(rounded.training.frozen, rounded.blobs.get)
    assert {each.dtype.itemsize for name, each in frozen.items() if name.endswith("codes")} == {1}
    assert not [name for name in frozen if name.endswith("base_layer.weight")]
    checkpoint = stored.write(rounded.blobs[rounded.train()])
    losses = [
        job.score(each)["loss"] for job in (stored, rounded) for each in (job.first, checkpoint)
    ]
    assert losses[2:] == pytest.approx(losses[:2], rel=1e-3)
    assert losses[1] < 0.995 * losses[0]
    for name in ("adapter_model.safetensors", "generation_config.json"):
        assert rounded.export(checkpoint)[name] == stored.export(checkpoint)[name]


def test_eight_bits_are_only_for_a_frozen_base(prepared):
    with pytest.raises(InputError, match="Add lora"):
        prepared(huggingface="acme/open", base_bits=8)
