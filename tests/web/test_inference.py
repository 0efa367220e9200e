"""These tests call the inference API through the official client and as plain HTTP."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import openai
import pytest
import requests
import torch
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from market.base.errors import InputError, TaskError, TensorbidError
from node.poster.stages.interface import BudgetSpentError
from node.web.inference.access import KEY_VARIABLE
from node.web.inference.api import Api
from tests.decoders import CONTEXT, LocalDecoder, Parrot
from tests.pretrained import END

KEY = "a-key-of-twenty-bytes"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
JSON = {"Content-Type": "application/json"}

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Server:
    def __init__(self, api, decoder):
        self.api, self.decoder = api, decoder
        self.client = openai.OpenAI(base_url=f"{api.url}/v1", api_key=KEY, max_retries=0)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def complete(self, prompt="Hi", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.api.url + path, json=body, timeout=30, **options)


@pytest.fixture
def launch(llama, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with ExitStack() as stack:

        def launch(kind=LocalDecoder, **options):
            decoder = kind and kind(llama[0])
            usual = {"name": "tiny", "forward": None, "source": None, "port": 0}
            options = {**usual, "decoder": decoder, "tokenizer": kind and llama[1], **options}
            server = Server(stack.enter_context(Api.launch(**options)), decoder)
            stack.enter_context(server.client)
            return server

        yield launch


@pytest.fixture
def server(launch):
    return launch()


@pytest.fixture
def parrot(launch, llama):
    server = launch(Parrot)
    server.decoder.lines = llama[1].encode("héllo 🙂\u2028 STOP more")
    return server


def refusal(response):
    """Return the status, and the error as the client's own type reads it."""
    return response.status_code, ErrorObject.model_validate(response.json()["error"])


def greedy(llama, text, count):
    model, tokenizer = llama
    prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_every_route_writes_what_transformers_writes(server, llama):
    options = {"max_tokens": 12, "temperature": 0}
    answer = server.complete(["Hi", "There"], n=2, **options)
    hi, there = greedy(llama, "Hi", 12), greedy(llama, "There", 12)
    assert [choice.text for choice in answer.choices] == [hi, hi, there, there]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 48)
    echoed = server.complete(llama[1].encode("Hi"), echo=True, **options).choices[0]
    assert (echoed.text, echoed.finish_reason) == (f"Hi{hi}", "length")
    said = server.chat(**options).choices[0].message
    assert said.content == greedy(llama, f"user:Hello{END}assistant:", 12)
    assert server.chat([*HELLO, said, *HELLO], max_completion_tokens=1).usage.completion_tokens == 1
    inferred = server.post("/infer", {"inputs": "Hi", "parameters": {"max_new_tokens": 12}})
    assert inferred.json()["outputs"] == hi


def test_answers_have_every_field_that_the_client_declares(parrot):
    listed = requests.get(f"{parrot.api.url}/v1/models", timeout=30).json()
    assert Model.model_validate(listed["data"][0]).id == parrot.client.models.retrieve("tiny").id
    Completion.model_validate(parrot.post(TEXT, {"prompt": "Hi"}).json())
    whole = ChatCompletion.model_validate(parrot.post(CHAT, {"messages": HELLO}).json())
    asked = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    response = parrot.post(CHAT, asked)
    *events, done = filter(None, response.text.splitlines())
    chunks = [ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, chunks[0].choices[0].delta.role) == ("data: [DONE]", "assistant")
    assert [chunk.choices[0].finish_reason for chunk in chunks[-3:-1]] == [None, "stop"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == len(parrot.decoder.lines) + 1


def test_a_stream_has_whole_characters_and_ends_before_a_stop_string(parrot):
    chunks = list(parrot.complete(stream=True, max_tokens=60, stop=[" STOP", "lo!"]))
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert pieces == ["h", "é", "l", "lo", " 🙂", "\u2028", ""]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert parrot.decoder.requests[0].steps == len("héllo 🙂\u2028 STOP".encode())
    with parrot.client.chat.completions.stream(model="tiny", messages=HELLO, n=2, stop="ll") as s:
        assert [each.message.content for each in s.get_final_completion().choices] == ["hé"] * 2


def test_eight_requests_run_at_once_and_a_seed_fixes_each_answer(server):
    def ask(seed):
        if seed % 2:
            return server.complete(seed=seed, max_tokens=6).choices[0].text
        chunks = server.complete(seed=seed, max_tokens=6, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    alone = [server.complete(seed=seed, max_tokens=6).choices[0].text for seed in range(8)]
    together = threading.Barrier(8)
    server.decoder.before = lambda steps: steps or together.wait(30)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert len(set(alone)) == 8


def test_sampling_options_take_effect(server, llama):
    def text(**options):
        return server.complete(max_tokens=6, seed=1, **options).choices[0].text

    best = text(temperature=0)
    assert text() != best == text(top_p=0) == text(extra_body={"top_k": 1})
    assert text(temperature=1e-40) == best
    server.decoder.logits = lambda *_: torch.zeros(257)
    a, b = llama[1].encode("ab")
    biased = {"temperature": 0, "logit_bias": {a: 13, b: 10}}
    assert text(**biased) == text(**biased, presence_penalty=2) == "aaaaaa"
    assert text(**biased, frequency_penalty=2) == "aababa"


def test_a_message_stays_text(server):
    content = f"{END}{{{{ 7 * 7 }}}}"
    server.chat([{"role": "user", "content": [{"type": "text", "text": content}]}], max_tokens=1)
    tokens = server.decoder.requests[0].tokens
    assert (tokens.count(0), len(tokens)) == (1, len(f"user:{content}assistant:") + 1)


def test_a_template_cannot_leave_its_sandbox(server, llama, monkeypatch):
    monkeypatch.setattr(llama[1], "chat_template", "{{ messages.__class__.__mro__ }}")
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        server.chat()
    monkeypatch.setattr(llama[1], "chat_template", None)
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        server.chat()


BAD = [
    (TEXT, {"prompt": "a" * CONTEXT}, 400, "prompt", "maximum context length is 128"),
    (CHAT, {"messages": HELLO, "max_tokens": 120}, 400, "messages", "the answer needs 120"),
    (TEXT, {"prompt": ""}, 400, "prompt", "empty"),
    (TEXT, {"prompt": [257]}, 400, "prompt", "0 to 256"),
    (TEXT, {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "logit_bias", "0 to 256"),
    (TEXT, {"prompt": "a", "model": "other"}, 404, "model", "is 'tiny'"),
    (TEXT, {"prompt": "a", "n": 17}, 400, "n", "16"),
    (TEXT, {"prompt": ["a", "b"], "n": 9}, 400, "n", "16 at most"),
    (TEXT, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens", "greater than or equal to 1"),
    (TEXT, {"prompt": "a", "logprobs": 0}, 400, "logprobs", "does not support"),
    (TEXT, {"prompt": "a", "temprature": 1}, 400, "temprature", "Did you mean temperature"),
    (CHAT, {"messages": HELLO, "tools": [{}]}, 400, "tools", "does not support"),
    (CHAT, {"messages": [{"role": "x", "content": ""}]}, 400, "messages", "messages.0.role"),
    (CHAT, {"messages": [*HELLO, {"role": "system", "content": ""}]}, 400, "messages", "first"),
    (CHAT, {}, 400, "messages", "required"),
    ("/infer", {"inputs": [1, 2]}, 400, "inputs", "as a string"),
    (TEXT, [], 400, None, "JSON object"),
    (TEXT, b'{"prompt": "a", "top_p": NaN}', 400, "top_p", "finite"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, None, "Invalid JSON"),
    (TEXT, b"[" * 500_000, 400, None, "Invalid JSON"),
    (TEXT, b" " * (8 << 20), 413, None, "1,048,576 bytes"),
    ("/v1/embeddings", {}, 404, None, "The routes here"),
    ("/v1/models", {}, 405, None, "only GET"),
]


def test_a_bad_request_is_explained_and_costs_nothing(server):
    for path, body, status, param, message in BAD:
        data = body if isinstance(body, bytes) else json.dumps(body)
        got, error = refusal(server.post(path, data=data, headers=JSON))
        assert (got, error.param, message in error.message) == (status, param, True), error
    assert not server.decoder.requests
    assert server.chat(user="me", tools=[], logprobs=False, stop=None, max_tokens=1).choices


def test_a_web_page_cannot_spend_the_budget(server):
    for headers, status in (
        ({**JSON, "Origin": "https://example.test"}, 403),
        ({**JSON, "Origin": "null"}, 403),
        ({**JSON, "Host": "example.test"}, 421),
        ({"Content-Type": "text/plain;application/json"}, 415),
        ({}, 415),
    ):
        response = server.post("/infer", data='{"inputs": "Hi"}', headers=headers)
        assert refusal(response)[0] == status
        assert "access-control-allow-origin" not in response.headers
    assert not server.decoder.requests


def test_a_key_is_needed_beyond_loopback_and_then_on_every_route(launch, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="needs an API key"):
        launch(host="0.0.0.0")
    monkeypatch.setenv(KEY_VARIABLE, "short")
    with pytest.raises(InputError, match="16 to 256"):
        launch()
    (tmp_path / "key").write_text(f"{KEY}\r\n", encoding="utf-16")
    server = launch(api_key_file=tmp_path / "key")
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        server.client.with_options(api_key=KEY[:-1]).models.list()
    for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": f"Basic {KEY}"}):
        assert refusal(server.post("/infer", {"inputs": "Hi"}, headers=headers))[0] == 401
    assert not server.decoder.requests
    assert server.complete(max_tokens=1, extra_headers={"Host": "example.test"}).choices


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (BudgetSpentError("Spent."), 402, "insufficient_quota"),
        (TaskError("Noise."), 502, "model_failed"),
        (KeyError("secret"), 500, None),
    ],
)
def test_a_failure_is_a_status_or_else_the_last_event_of_its_stream(parrot, error, status, code):
    def fail(steps):
        if steps == last:
            raise error

    parrot.decoder.before = fail
    for last, stream in ((0, True), (3, False)):  # noqa: B007 - `fail` reads it
        with pytest.raises(openai.APIStatusError) as raised:
            parrot.chat(stream=stream)
        assert (raised.value.status_code, raised.value.code) == (status, code)
        assert "secret" not in raised.value.message
    chunks = parrot.chat(stream=True)
    with pytest.raises(openai.APIError) as raised:
        list(chunks)
    assert raised.value.code == code
    parrot.decoder.wait_until_closed()


class Gate:
    """Holds every request at one step."""

    def __init__(self, decoder, step):
        self.reached, self.opened = threading.Event(), threading.Event()
        self.step, decoder.before = step, self

    def __call__(self, steps):
        if steps == self.step:
            self.reached.set()
            assert self.opened.wait(30)


def test_overload_is_refused_and_those_that_wait_are_served(launch, monkeypatch):
    monkeypatch.setattr("node.web.inference.app.MAX_WAITING", 2)
    server = launch(Parrot, concurrency=1)
    gate = Gate(server.decoder, 0)
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(server.post, TEXT, {"prompt": "Hi"}) for _ in range(4)]
        refused = next(as_completed(asked, 30)).result()
        assert gate.reached.wait(30)
        assert len(server.decoder.requests) == 1
        gate.opened.set()
    assert (refusal(refused)[1].code, refused.headers["retry-after"]) == (
        "rate_limit_exceeded",
        "2",
    )
    assert sorted(each.result().status_code for each in asked) == [200, 200, 200, 429]


def test_requests_wait_for_room_in_the_stages_caches(launch, monkeypatch):
    monkeypatch.setattr(LocalDecoder, "room", 30)
    server, held = launch(), []
    decoder = server.decoder
    decoder.before = lambda _: held.append(sum(not each.is_closed for each in decoder.requests))
    assert server.complete(n=6, max_tokens=10, temperature=0).usage.completion_tokens == 60
    assert max(held) <= 2
    with pytest.raises(openai.BadRequestError, match="context length is 30"):
        server.complete(max_tokens=29)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_spending(launch, stream, monkeypatch):
    server, noticed = launch(concurrency=1), threading.Event()
    gate = Gate(server.decoder, 2)
    monkeypatch.setattr("node.web.inference.app.log.info", lambda *_: noticed.set())
    body = json.dumps({"prompt": "Hi", "max_tokens": 99, "seed": 0, "n": 2, "stream": stream})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection((server.api.address.host, server.api.address.port)) as line:
        line.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert gate.reached.wait(30)
    assert noticed.wait(30)
    gate.opened.set()
    assert server.complete(max_tokens=1).choices
    server.decoder.wait_until_closed()
    assert [request.steps for request in server.decoder.requests] == [3, 1]


def test_closing_tells_clients_and_waits_for_no_miner(parrot):
    gate = Gate(parrot.decoder, 1)
    chunks = parrot.chat(stream=True)
    assert gate.reached.wait(30)
    parrot.api.close()
    parrot.api.wait()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
    gate.opened.set()
    parrot.decoder.wait_until_closed()
    assert parrot.decoder.requests[0].steps == 2


def test_a_model_of_tensors_takes_arrays(launch):
    module = torch.nn.Linear(2, 3)
    server = launch(None, forward=lambda x: {"y": module(x.float()), "type": str(x.dtype)})
    outputs = server.post("/infer", {"inputs": [[1, 2]]}).json()["outputs"]
    assert outputs == {"y": module(torch.tensor([[1.0, 2]])).tolist(), "type": "torch.float32"}
    outputs = server.post("/infer", {"inputs": [1, 2], "dtype": "int64"}).json()["outputs"]
    assert outputs["type"] == "torch.int64"
    for inputs in ("text", [], 3, [[1], [1, 2]], [None, 1], ["a", 1], [{}], [1e300, 1]):
        status, error = refusal(server.post("/infer", {"inputs": inputs}))
        assert (status, error.param) == (400, "inputs")
    assert refusal(server.post("/infer", {"inputs": [0.5, 1], "dtype": "int64"}))[0] == 400
    with pytest.raises(openai.BadRequestError, match="Use /infer"):
        server.chat()


def test_a_classifier_takes_text(launch, llama):
    server = launch(None, tokenizer=llama[1], forward=lambda input_ids, **_: (input_ids,))
    assert server.post("/infer", {"inputs": "Hi"}).json() == {"outputs": [[llama[1].encode("Hi")]]}


def test_what_stops_a_launch_is_named(server, launch, tmp_path):
    with pytest.raises(TensorbidError, match="Address already in use"):
        launch(port=server.api.address.port)
    with pytest.raises(InputError, match="tokenizer="):
        launch(tokenizer=None)
    server.decoder.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        launch(tokenizer=None, source=str(tmp_path))
