"""`serve` and the dashboard answer their owner, and nobody else who lacks the key."""

import base64
import http.client
import json
import os
import socket
from contextlib import closing, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import tomli_w
import trio

from cli.dashboard import dashboard
from node.web.callers import user_of
from node.web.inference.access import KEY_VARIABLE
from node.web.inference.api import Api
from tests.parties import NETWORK

NOBODY = 65534
KEY = "a-key-of-twenty-bytes"


@contextmanager
def another_users_socket():
    """Only root can act as a second user. Anyone else has the server take itself for one."""
    if os.geteuid():
        with socket.socket() as made, patch("os.geteuid", return_value=os.geteuid() + 1):
            yield made
        return
    os.seteuid(NOBODY)
    try:
        made = socket.socket()
    finally:
        os.seteuid(0)
    with made:
        yield made


def ask(client, port, path, body=None, host="127.0.0.1", **headers):
    client.settimeout(60)
    client.connect((host, port))
    with closing(http.client.HTTPConnection("localhost", port)) as connection:
        connection.sock = client
        headers |= {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


@contextmanager
def serving(calls, **options):
    def forward(inputs):
        calls.append(inputs)
        return inputs

    with Api.launch(name="m", forward=forward, decoder=None, source=None, port=0, **options) as api:
        yield api.address.port


def test_another_user_cannot_spend_the_budget_without_a_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    calls, body = [], '{"inputs": [1]}'
    with serving(calls) as port:
        with another_users_socket() as client:
            status, text, _ = ask(client, port, "/infer", body, Authorization="Bearer unused")
        assert (status, calls) == (403, [])
        assert json.loads(text)["error"]["code"] == "not_owner"
        assert ask(socket.socket(), port, "/infer", body, Authorization="Bearer unused")[0] == 200
        # Java's clients connect in this way.
        both = socket.socket(socket.AF_INET6)
        assert ask(both, port, "/infer", body, host="::ffff:127.0.0.1")[0] == 200
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with serving(calls) as port, another_users_socket() as client:
        assert ask(client, port, "/infer", body, Authorization=f"Bearer {KEY}")[0] == 200


@pytest.mark.parametrize("is_linux", [True, False])
def test_a_socket_that_was_closed_after_its_request_is_nobodys(is_linux, monkeypatch):
    monkeypatch.setattr("psutil.LINUX", is_linux)
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        accepted, peer = server.accept()
        with accepted:
            client.shutdown(socket.SHUT_WR)
            assert user_of(peer, server.getsockname()) == os.geteuid()
            client.close()
            assert user_of(peer, server.getsockname()) is None


def test_the_dashboard_asks_another_user_for_its_key(tmp_path, monkeypatch):
    def visit(port):
        for path in ("/", "/metrics", "/api/v1/jobs"):
            assert ask(socket.socket(), port, path)[0] == 200
            with another_users_socket() as client:
                status, _, headers = ask(client, port, path)
            assert (status, headers.get("WWW-Authenticate", "")[:5]) == (401, "Basic")
        key = (tmp_path / "dashboard.key").read_text().strip()
        typed = base64.b64encode(f"anyone:{key}".encode()).decode()
        for shown, status in {
            f"Bearer {key}": 200,
            f"Basic {typed}": 200,
            f"Bearer {KEY}": 401,
            "Basic é": 401,
        }.items():
            with another_users_socket() as client:
                assert ask(client, port, "/api/v1/jobs", Authorization=shown)[0] == status

    async def visit_and_stop(_poller):
        await trio.to_thread.run_sync(visit, urlsplit(announced[0]["url"]).port)
        raise KeyboardInterrupt

    announced = []
    monkeypatch.setenv("TENSORBID_HOME", str(tmp_path))
    monkeypatch.setattr("cli.output.emit_json", announced.append)
    monkeypatch.setattr("node.web.dashboard.poller.NetworkPoller.run", visit_and_stop)
    values = NETWORK.model_dump(mode="json", exclude_none=True)
    (tmp_path / "network.toml").write_text(tomli_w.dumps(values))
    dashboard(port=0, as_json=True)
    assert (tmp_path / "dashboard.key").stat().st_mode & 0o077 == 0
