"""The routes."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from recsys.errors import DeniedError, InputError, RecsysError
from recsys.ingest.times import format_time
from recsys.server import bodies, explore
from recsys.server.answers import Answer, Answerer, Question
from recsys.server.batcher import Batcher, OverloadedError
from recsys.server.current import CurrentModel
from recsys.server.events import store_events
from recsys.server.guard import Guard, refusal
from recsys.server.metrics import Measured, Metrics

PAGE = Path(__file__).with_name("page")
Words = Annotated[str, Query(max_length=512)]


def make_app(current: CurrentModel, key: str | None) -> ASGIApp:
    @asynccontextmanager
    async def watching(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threading.Thread(target=current.watch, args=[stop], daemon=True).start()
        yield
        stop.set()

    app = FastAPIOffline(
        title="recsys", version=version("recsys"), redoc_url=None, static_url="/docs-assets", lifespan=watching
    )
    metrics = Metrics(current)
    questions: Batcher[Question, Answer] = Batcher(Answerer(current, metrics.batches.observe))
    _add_api(app, current, metrics, questions)
    _add_page(app, questions)
    for kind in (RequestValidationError, HTTPException, RecsysError, OverloadedError):
        app.add_exception_handler(kind, _as_refusal)
    if key is not None:  # so that the API's page asks for it
        description = app.openapi()
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
    return Measured(Guard(app, key), metrics)


def _add_api(app: FastAPI, current: CurrentModel, metrics: Metrics, questions: Batcher[Question, Answer]) -> None:
    arrivals: Batcher[bodies.NewEvents, Answer] = Batcher(partial(store_events, current))

    @app.post("/recommend", response_model=bodies.Rows)
    async def recommend(body: bodies.Recommend) -> Response:
        """The best items for a user, a visitor or several users."""
        return JSONResponse(await questions.ask(body))

    @app.post("/similar", response_model=bodies.Rows)
    async def similar(body: bodies.Similar) -> Response:
        """The items nearest to an item."""
        return JSONResponse(await questions.ask(body))

    @app.post("/predict", response_model=bodies.Rows)
    async def predict(body: bodies.Predict) -> Response:
        """A score for each pair, in their order: a probability if the log had labels."""
        return JSONResponse(await questions.ask(body))

    @app.post("/events", response_model=bodies.Stored)
    async def events(body: bodies.NewEvents) -> Response:
        """Store events. They are on disk before the answer, and change their users' next lists."""
        answer = await arrivals.ask(body)
        metrics.events.inc(answer["stored"])
        return JSONResponse(answer)

    @app.get("/health")
    async def health(request: Request) -> dict[str, Any]:
        """The model's id and the age of its data. Without the API key, only the status."""
        recommender, model = current.recommender, current.recommender.model
        details = {
            "model": recommender.id,
            "latest_event": format_time(model.latest_event) if model.schema.timed else None,
            "data_age_seconds": round(recommender.data_age),
            "live_events": recommender.live.n_events,
            "problem": current.problem,
        }
        return {"status": "ok", **(details if request.scope["is_trusted"] else {})}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI, questions: Batcher[Question, Answer]) -> None:
    app.mount("/page", StaticFiles(directory=PAGE))
    route = partial(app.get, include_in_schema=False)

    @route("/")
    async def page() -> Response:
        return FileResponse(PAGE / "index.html")

    @route("/explore/model")
    async def model() -> Answer:
        return await questions.ask(explore.summary)

    @route("/explore/users")
    async def users(prefix: Words = "") -> Answer:
        return await questions.ask(partial(explore.users, prefix=prefix))

    @route("/explore/history")
    async def history(user: Words) -> Answer:
        return await questions.ask(partial(explore.history, user=user))

    @route("/explore/items")
    async def items(words: Words = "") -> Answer:
        return await questions.ask(partial(explore.items, words=words))


async def _as_refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"][1:] if "[" not in str(part) and "-" not in str(part))
        message = f"{place or 'the body'}: {first['msg']}"
        return refusal(422, message[:500].encode(errors="replace").decode())
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    if isinstance(error, OverloadedError):
        return refusal(503, "The server is overloaded. Try again shortly.")
    return refusal(422 if isinstance(error, InputError) and not isinstance(error, DeniedError) else 503, str(error))
