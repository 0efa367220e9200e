"""Load models from a small server on loopback that answers as the Hugging Face hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
import transformers
from huggingface_hub import constants

from market.base.errors import InputError
from node.poster.training.output import write_model
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow
TOKEN = "hf_accepted"
NEW, OLD = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}


class Hub(BaseHTTPRequestHandler):
    """This hub has `acme/open`, and `acme/gated` for whoever sends `TOKEN`."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")[1:]
        name, (verb, revision, *file) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        commit, is_known = COMMITS.get(revision), self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name not in ("acme/open", "acme/gated"):
            return self.answer(401, error="RepoNotFound")
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        if verb == "revision":
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
        if verb == "tree":
            return self.answer(404, error="EntryNotFound") if file else self.answer(200, b"[]")
        if name == "acme/gated" and not is_known:
            return self.answer(403 if self.headers["Authorization"] else 401, error="GatedRepo")
        if not (path := self.server.folder.joinpath(commit, *file)).is_file():
            return self.answer(404, error="EntryNotFound", commit=commit)
        return self.answer(200, path.read_bytes(), commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None, commit=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        for name, value in (headers | {"X-Error-Code": error, "X-Repo-Commit": commit}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_pretrained("llama", tmp_path / NEW)
    save_pretrained("llama", tmp_path / OLD, initializer_range=0.4)
    (tmp_path / "story.txt").write_text("to be or not to be, " * 4)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, url = tmp_path, f"http://127.0.0.1:{server.server_port}"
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
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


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
