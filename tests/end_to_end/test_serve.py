"""`tensorbid serve` on hired miners, with the official client."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import finish

pytestmark = pytest.mark.slow
TOKENS = 6
KEY = "a-key-of-twenty-bytes"


def test_eight_clients_get_what_transformers_writes_and_ctrl_c_settles(market, tmp_path):
    import openai

    from tests.adapters import with_adapters
    from tests.decoders import tiny_llama

    model, tokenizer = tiny_llama()
    model.save_pretrained(tmp_path / "first")
    model = with_adapters(type(model).from_pretrained(tmp_path / "first"), task_type="CAUSAL_LM")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    chats = [[{"role": "user", "content": f"Say {number}."}] for number in range(8)]

    def locally(messages):
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        prompt = tokenizer.apply_chat_template(messages, **options)
        tokens = model.generate(**prompt, max_new_tokens=TOKENS)[0, prompt.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def ask(number):
        options = {"model": "tiny", "messages": chats[number], "temperature": 0}
        answer = client.chat.completions.create(**options, max_tokens=TOKENS, stream=number > 3)
        if number > 3:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    funds = market.funds
    flags = ("--name", "tiny", "--stages", 2, "--budget", 5, "--port", 0, "--json")
    (tmp_path / "key").write_text(KEY)
    process = market.terminal.start("serve", tmp_path, *flags, "--api-key-file", tmp_path / "key")
    served = json.loads(process.stdout.readline())
    assert "url" in served, finish(process, code=1).stderr
    try:
        with openai.OpenAI(base_url=f"{served['url']}/v1", api_key=KEY, max_retries=0) as client:
            assert [each.id for each in client.models.list()] == ["tiny"]
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(ask, range(8))) == [locally(chat) for chat in chats]
    finally:
        process.send_signal(signal.SIGINT)
        ended = finish(process)
    assert ended.stdout == ""
    assert "Say" not in ended.stderr
    assert KEY not in ended.stderr
    summary = market.terminal.json("job", "status", served["job"])
    spent = int(summary["paid"]) + int(summary["fees"])
    assert (summary["state"], market.view.escrow(served["job"])) == ("done", 0)
    assert all(int(miner["earned"]) > 0 for miner in summary["miners"])
    assert funds - market.funds == spent > 0


def test_what_would_stop_the_server_is_found_before_the_escrow(market):
    funds, fails = market.funds, market.terminal.error
    assert "needs an API key" in fails("serve", "unused", "--host", "0.0.0.0", code=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fails(
            "serve", "unused", "--port", taken.getsockname()[1], code=1
        )
    assert market.funds == funds
