"""Serves Prometheus metrics. They are read for each scrape, so they cost nothing in between."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import trio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from node.operator.web_address import HttpAddress
from node.web.server import ANY_NAME, error_response, serve_http

PATH = "/metrics"


@dataclass(frozen=True)
class Sample:
    name: str
    """The name omits the prefix `tensorbid_`. One that ends in `_total` is a counter."""
    meaning: str
    value: float
    labels: Mapping[str, str] = field(default_factory=dict)


def metrics_response(readings: Iterable[Sample]) -> Response:
    return Response(generate_latest(_Scrape(readings)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def serve_metrics(
    address: str,
    read: Callable[[], Awaitable[Iterable[Sample]]],
    task_status: Any = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run a server whose only route is /metrics."""
    lock = trio.Lock()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response: Response = error_response(HTTPStatus.NOT_FOUND, f"Only GET {PATH} is here.")
        if scope["path"] == PATH and scope["method"] in ("GET", "HEAD"):
            # Scrapes must not take all the threads that the node works with.
            async with lock:
                response = metrics_response(await read())
        await response(scope, receive, send)

    place = HttpAddress.parse(address)
    # A Prometheus on another machine may know this one by any name.
    names = () if place.is_loopback else (ANY_NAME,)
    await serve_http(app, place, names, task_status=task_status)


@dataclass
class _Scrape:
    readings: Iterable[Sample]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for reading in self.readings:
            name = f"tensorbid_{reading.name}"
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(name, reading.meaning, labels=list(reading.labels))
            families[name].add_metric(list(reading.labels.values()), reading.value)
        yield from families.values()
        yield from ProcessCollector(registry=None).collect()
