"""`/health` and `/metrics`. They need no signature, so they show nothing that is not on chain anyway."""

from collections.abc import Callable, Mapping

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def monitoring(gauges: Mapping[str, tuple[str, Callable[[], float]]], *collectors: Collector) -> list[Route]:
    """The two routes. `gauges` gives each Prometheus gauge's description, and how to read it."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in collectors:
        registry.register(collector)
    for name, (about, read) in gauges.items():
        Gauge(f"fedledger_{name}", about, registry=registry).set_function(read)
    return [
        Route("/health", lambda _: JSONResponse({"status": "ok"})),
        Route("/metrics", lambda _: Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)),
    ]
