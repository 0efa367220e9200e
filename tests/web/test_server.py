"""These tests cover the HTTP server that nodes and the dashboard share, and a node's metrics."""

from contextlib import suppress

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from market.base.errors import TensorbidError
from node.operator.web_address import HttpAddress
from node.web.metrics import Sample, serve_metrics
from node.web.server import MAX_CONNECTIONS

AWKWARD = 'a"b\\c\nd'


async def read():
    return [
        Sample("tasks_total", "Tasks.", 3, {"name": AWKWARD}),
        Sample("chain_up", "Up.", True),
        Sample("tasks_total", "Tasks.", 4, {"name": "plain"}),
    ]


@pytest.fixture
async def place(nursery):
    return await nursery.start(serve_metrics, "0", read)


async def exchange(place, request):
    async with await trio.open_tcp_stream(place.host, place.port) as stream:
        await stream.send_all(request)
        return b"".join([piece async for piece in stream]).decode()


async def ask(place, line="GET /metrics", host="localhost"):
    request = f"{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"
    head, _, body = (await exchange(place, request.encode())).partition("\r\n\r\n")
    return int(head.split()[1]), body


async def test_prometheus_can_parse_what_is_served(place):
    status, body = await ask(place)
    families = {family.name: family for family in text_string_to_metric_families(body)}
    tasks, up = families["tensorbid_tasks"], families["tensorbid_chain_up"]
    assert (status, place.host, tasks.type, up.type) == (200, "127.0.0.1", "counter", "gauge")
    assert {each.labels["name"]: each.value for each in tasks.samples} == {AWKWARD: 3, "plain": 4}
    assert families["process_resident_memory_bytes"].samples[0].value > 0
    assert [(await ask(place, line))[0] for line in ("GET /", "POST /metrics")] == [404, 404]


async def test_only_names_that_a_stranger_cannot_point_here_are_answered(place):
    for host in ("127.0.0.1:80", "LocalHost:1", "[::1]:8", "192.0.2.1"):
        assert (await ask(place, host=host))[0] == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:1", "a@[::1]"):
        status, body = await ask(place, host=host)
        assert (status, "tensorbid_" in body) == (421, False)


async def test_bad_requests_leave_the_server_running(place, monkeypatch):
    monkeypatch.setattr("node.web.server._IDLE_SECONDS", 0.1)
    tail = b"Host: localhost\r\nConnection: close\r\n\r\n"
    upgrade = b"Host: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
    for request in (
        b"\x16\x03\x01\x02\x00\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n" + tail,
        b"GET /metrics HTTP/1.1\r\n" + upgrade,
        b"GET /metrics HTTP/1.0\r\n\r\n",
    ):
        assert "tensorbid_" not in await exchange(place, request)
    monkeypatch.undo()
    assert (await ask(place))[0] == 200


async def test_a_body_that_is_refused_unread_does_not_hold_its_connection(place):
    head = b"POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = b"1\r\na\r\n" * 50 + b"0\r\n\r\n"
    after = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with trio.fail_after(30):
        assert "tensorbid_" in await exchange(place, head + body + after)


async def test_connections_past_the_limit_are_closed(place):
    idle = [await trio.open_tcp_stream(place.host, place.port) for _ in range(MAX_CONNECTIONS + 1)]
    with trio.fail_after(4), suppress(trio.BrokenResourceError):
        assert await idle[-1].receive_some() == b""
    for stream in idle:
        await stream.aclose()


async def test_a_port_that_is_taken_is_named(place):
    with pytest.raises(TensorbidError, match=f"{place}: Address already in use"):
        await serve_metrics(str(place), read)


@pytest.mark.parametrize(
    ("text", "meant"),
    [("9464", "127.0.0.1:9464"), (" localhost:1 ", "127.0.0.1:1"), ("[::]:80", "[::]:80")],
)
def test_an_address_may_be_written_in_the_usual_ways(text, meant):
    assert str(HttpAddress.parse(text)) == meant


@pytest.mark.parametrize("text", ["", "True", ":9464", "0.0.0.0", "host:80", "1.2.3.4:70000"])
def test_a_bad_address_is_explained(text):
    with pytest.raises(ValueError, match=r"Write|Choose"):
        HttpAddress.parse(text)
