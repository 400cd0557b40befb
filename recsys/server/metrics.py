"""What /metrics reports, for Prometheus."""

import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recsys.server.current import CurrentModel

ROUTES = (
    "/recommend",
    "/similar",
    "/related",
    "/rank",
    "/audience",
    "/predict",
    "/events",
    "/items",
    "/health",
    "/metrics",
)
SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, current: CurrentModel) -> None:
        self.current, self.registry = current, CollectorRegistry()
        own = self.registry
        self.requests = Counter("recsys_requests", "Requests answered.", ["route", "status"], registry=own)
        self.seconds = Histogram("recsys_request_seconds", "Time to answer.", ["route"], registry=own, buckets=SECONDS)
        self.batches = Histogram("recsys_batch_users", "Users per batch.", registry=own, buckets=(1, 4, 16, 64, 256))
        self.events = Counter("recsys_events_stored", "Events put in the journal.", registry=own)
        self.model = Gauge("recsys_model", "The version being served.", ["id"], registry=own)
        readings = {
            "recsys_data_age_seconds": ("Since the model's latest event.", lambda: current.recommender.data_age),
            "recsys_model_swaps": ("New versions picked up.", lambda: current.swaps),
            "recsys_model_refused": (
                "1 while the newest version cannot be used.",
                lambda: float(bool(current.problem)),
            ),
        }
        for name, (meaning, reading) in readings.items():
            Gauge(name, meaning, registry=own).set_function(reading)

    def text(self) -> bytes:
        self.model.clear()
        self.model.labels(self.current.recommender.id).set(1)
        return generate_latest(self.registry)


@dataclass
class Measured:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, started = scope["path"] if scope.get("path") in ROUTES else "other", time.perf_counter()

        async def send_measured(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        await self.app(scope, receive, send_measured)
