"""The routes."""

import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from recsys.api.recommender import Recommender
from recsys.errors import DeniedError, InputError, RecsysError
from recsys.ingest.times import format_time
from recsys.server import bodies, explore, replies
from recsys.server.answers import Answer, attempt
from recsys.server.batcher import Batcher, OverloadedError
from recsys.server.costly import MAX_CHEAP_BYTES
from recsys.server.current import CurrentModel
from recsys.server.guard import Guard, refusal
from recsys.server.lanes import Lanes
from recsys.server.metrics import Measured, Metrics

PAGE = Path(__file__).with_name("page")
REFUSALS = {401: "The API key is missing or wrong.", 413: "The body is too large.", 422: "The request is at fault."}
REFUSALS |= {503: "Try again shortly."}
Words = Annotated[str, Query(max_length=512)]
Count = Annotated[int, Query(ge=0, le=10**9)]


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
    lanes = Lanes(current, metrics)
    _add_api(app, lanes)
    _add_monitoring(app, current, metrics, lanes)
    _add_page(app, current)
    for kind in (RequestValidationError, HTTPException, RecsysError, OverloadedError):
        app.add_exception_handler(kind, _as_refusal)
    if key is not None:  # so that the API's page asks for it
        description = app.openapi()
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
    return Measured(Guard(app, key), metrics)


def _add_api(app: FastAPI, lanes: Lanes) -> None:
    class BySize(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            parsing, kind = super().get_route_handler(), get_type_hints(self.endpoint)["body"]

            async def handle(request: Request) -> Response:
                content = await request.body()
                return (
                    _json(await lanes.aside(kind, content))
                    if len(content) > MAX_CHEAP_BYTES
                    else await parsing(request)
                )

            return handle

    router = APIRouter(
        route_class=BySize,
        responses={status: {"model": replies.Refusal, "description": meaning} for status, meaning in REFUSALS.items()},
    )

    @router.post("/recommend", response_model=replies.Rows)
    async def recommend(body: bodies.Recommend, request: Request) -> Response:
        """The best items for a user, a visitor or several users."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/similar", response_model=replies.Rows)
    async def similar(body: bodies.Similar, request: Request) -> Response:
        """The items nearest to an item."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/related", response_model=replies.Rows)
    async def related(body: bodies.Related, request: Request) -> Response:
        """What is taken together with an item or a cart."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/rank", response_model=replies.Rows)
    async def rank(body: bodies.Rank, request: Request) -> Response:
        """Every given item, once, in the order that suits a user."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/audience", response_model=replies.Rows)
    async def audience(body: bodies.Audience, request: Request) -> Response:
        """The users most likely to convert on an item. The score is each one's chance."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/predict", response_model=replies.Rows)
    async def predict(body: bodies.Predict, request: Request) -> Response:
        """A score for each pair, in their order: a probability if the log had labels."""
        return _json(await lanes.answer(body, await request.body()))

    @router.post("/events", response_model=replies.Stored)
    async def events(body: bodies.NewEvents) -> Response:
        """Store events. They are on disk before the answer, and change their users' next lists.

        The example is empty, so that trying it stores nothing. An event is like {"user_id": "7", "item_id": "P042"}.
        """
        return _json(await lanes.store(body))

    @router.post("/items", response_model=replies.StoredItems)
    async def items(body: bodies.NewItems) -> Response:
        """Add items, or change some of their columns. They are on disk and in force before the answer.

        The example is empty, so that trying it stores nothing. An item is like {"item_id": "P042", "stock": 0}.
        """
        return _json(await lanes.store_items(body))

    app.include_router(router)


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


def _add_monitoring(app: FastAPI, current: CurrentModel, metrics: Metrics, lanes: Lanes) -> None:
    @app.get("/health")
    async def health(request: Request) -> Response:
        """The model's id and its data's age, or without the API key only the status. 503 if it is unfit to serve."""
        failure = "A request has not ended for half a minute." if lanes.questions.is_stuck else current.failure
        recommender, model = current.recommender, current.recommender.model
        details = {
            "model": recommender.id,
            "latest_event": format_time(model.latest_event) if model.schema.timed else None,
            "data_age_seconds": round(recommender.data_age),
            "live_events": recommender.live.n_events,
            "problem": failure,
        }
        body = {"status": "failing" if failure else "ok", **(details if request.scope["is_trusted"] else {})}
        return JSONResponse(body, 503 if failure else 200)

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI, current: CurrentModel) -> None:
    def look_up(asked: Sequence[Callable[[Recommender], Answer]]) -> list[Answer | Exception]:
        return [attempt(question, current.recommender) for question in asked]

    questions = Batcher(look_up)  # of its own, as these read whole tables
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
    async def history(
        user: Words, offset: Count = 0, count: Annotated[int, Query(ge=1, le=bodies.MAX_CARDS)] = 50
    ) -> Answer:
        return await questions.ask(partial(explore.history, user=user, offset=offset, count=count))

    @app.post("/explore/items", include_in_schema=False)
    async def items(search: bodies.ItemSearch) -> Answer:
        return await questions.ask(partial(explore.items, search=search))

    @app.post("/explore/cards", include_in_schema=False)
    async def cards(wanted: bodies.Cards) -> Answer:
        return await questions.ask(partial(explore.cards, wanted=wanted))


async def _as_refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return refusal(422, bodies.first_fault(error.errors()[0]["loc"][1:], error.errors()[0]["msg"]))
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    if isinstance(error, OverloadedError):
        return refusal(503, "The server is overloaded. Try again shortly.")
    return refusal(422 if isinstance(error, InputError) and not isinstance(error, DeniedError) else 503, str(error))
