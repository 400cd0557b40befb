"""Later events, sent to a model as a server would get them, for lists that are renewed as they come."""

from collections.abc import Callable, Iterator

from recsys.data.dating import latest_time
from recsys.data.growth import event_context
from recsys.data.ids import IdMap
from recsys.data.splits import request_times
from recsys.data.standing import standing_events
from recsys.data.store import EventStore
from recsys.data.stored_events import EventRows, StoredEvents
from recsys.evaluation.compare import Checkpoint
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth
from recsys.ingest.events import Events
from recsys.model.live import caught_up
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import Request, UserBatch
from recsys.tensors.ragged import true_at

MOST_MOMENTS = 24


def replay_times(model: Model, events: Events) -> list[int]:
    """When lists are made. It is just once, unless the model's lists hold for less time than the events take."""
    clock, start = model.clock, int(events.order.min()) - 1
    if events.time is None or not clock.is_fast:
        return [start]
    end = latest_time(events.time)
    count = min(round((end - start) / clock.horizon), MOST_MOMENTS)
    return request_times(events.time, start, end - clock.horizon // 2, max(count, 1))


def replayed(
    counted: Engine, events: Events, times: list[int], ask: Callable[[Engine], Request]
) -> Iterator[Checkpoint]:
    for time in times:
        past = events.where(events.order <= time)
        coming = events.where((events.order > time) & (events.order <= time + counted.model.clock.horizon))
        engine = Engine(caught_up(counted.model, past), counted.device) if len(past) else counted
        model, users = engine.model, IdMap.of(coming.user, "string")
        rows = _rows(model, coming, users, model.items.ids.extended(coming.item))
        answers = standing_events(StoredEvents.of(rows, len(users), model.config.seed).log)
        if len(judged := true_at(answers.goal_events().lengths > 0)):
            ids, request = users.text(judged), ask(engine)
            queries = engine.queries(UserBatch(ids, model.users.ids.rows(ids), live=past))
            holdout = Holdout(queries, Truth.of(answers.histories(judged)), request.eligible.scope.allowed.cpu())
            yield Checkpoint(engine.pipeline, holdout.to(engine.device), _known(model, past), request)


def _rows(model: Model, events: Events, users: IdMap, items: IdMap) -> EventRows:
    return EventRows.of(events, users.rows(events.user), items.rows(events.item), event_context(model.schema, events))


def _known(model: Model, past: Events) -> EventStore:
    """What the baselines count."""
    users = model.users.ids.extended(past.user)
    rows = _rows(model, past, users, model.items.ids)
    usable = rows.item >= 0
    return model.data.store.plus(rows.where(usable), past.clicked[usable], len(users), True, model.config.seed)
