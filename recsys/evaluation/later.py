"""Judging a saved model on events that came after its training."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.dating import latest_time
from recsys.data.entities import Users
from recsys.data.features import FeatureSet
from recsys.data.identity import Logins, identify
from recsys.data.ids import IdMap
from recsys.data.log import EventLog
from recsys.data.splits import Cutoff
from recsys.data.standing import standing_events
from recsys.data.stored_events import EventRows, StoredEvents
from recsys.data.visits import are_one_visit_users, mid_visit_places, next_goal_basket
from recsys.errors import InputError, RefusedError, collecting_notes
from recsys.evaluation.compare import Checkpoint, compare, with_side_results
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth
from recsys.evaluation.replay import replay_times, replayed
from recsys.ingest.events import Events
from recsys.ingest.ids import id_text
from recsys.ingest.kinds import GOAL, has_bit
from recsys.ingest.numbers import strict_numbers
from recsys.ingest.roles import ITEM, TIME, USER, id_column
from recsys.ingest.tables import Table
from recsys.ingest.times import format_duration, format_time
from recsys.model.model import Model
from recsys.model.record import NOT_RENEWED, Evaluation
from recsys.pipeline.engine import Engine
from recsys.pipeline.histories import places_among
from recsys.pipeline.request import Request, UserBatch
from recsys.signals.batch import Queries
from recsys.tensors.keys import occurrences, pair_key
from recsys.tensors.ragged import lookup, true_at
from recsys.tensors.selection import best_items

SUPPLIED = "supplied lists"
LEAST_SHARED_EVENTS = 3  # a user who repeats may match a shorter history by chance


def evaluate(engine: Engine, events: Events, ask: Callable[[Engine], Request], supplied: Table | None) -> Evaluation:
    """`ask` makes the request, for this engine or for one that knows of more items."""
    model, schema, request = engine.model, engine.model.schema, ask(engine)
    if request.exclusions:
        raise InputError("An evaluation takes items to exclude for everybody, so the table cannot name users.")
    table, events = events.table, events.where(events.clicked & events.by_someone)
    if not has_bit(events.code, GOAL).any():
        raise InputError(
            f"No event in {table.name} counts as a like by a user, of the goal ({events.grading.goal}): "
            f"{'; '.join(events.grading.describe())}."
        )
    # Liked items that the model never heard of get rows too: they count as missed.
    active, user, _ = identify(events, Users.of(IdMap.empty(), FeatureSet()), FeatureSet(), Logins.none())
    users, items = active.ids, model.items.ids.extended(events.item)
    time = events.time if schema.timed else None
    given = EventRows.of(events, user, items.rows(events.item), FeatureSet().blank(len(events)))
    later = StoredEvents.of(given, len(users), model.config.seed).log
    ids = users.text(torch.arange(len(users)))
    rows = model.users.ids.rows(ids)
    _refuse_training_events(model, table, later, model.log.histories(rows), timed=time is not None)
    window = f"the {len(later):,} events in {table.name}"
    if time is not None:
        window += f", from {format_time(int(time.min()))} to {format_time(int(time.max()))}"
        known = model.data.as_of(Cutoff.at_time(model.log, int(time.min()) - 1))
        if len(known.store) < len(model.data.store):
            engine = Engine(model := model.recounted(known, model.clock, engine.device), engine.device)

    in_words = window
    queries, answers = engine.queries(UserBatch(ids, rows)), standing_events(later)
    # Someone else's lists were made before the visits.
    by_visit = time is not None and supplied is None and are_one_visit_users(queries.history.lengths)
    if by_visit and (place := mid_visit_places(later, model.config.seed)).any():
        queries, answers = _within_visits(queries, later, place, len(model.items))
        window = f"the next item within the visits of {window}"
    if not len(judged := true_at(answers.goal_events().lengths > 0)):
        raise InputError(f"In {table.name}, every event of the goal is undone by a later one.")
    holdout = Holdout(queries.take(judged), Truth.of(answers.histories(judged)), request.eligible.scope.allowed.cpu())
    others = {}
    if supplied is not None:
        others[SUPPLIED] = _read_lists(supplied, ids.take(judged.numpy()), items, request.k).to(engine.device)
    once, seen = (
        Checkpoint(engine.pipeline, holdout.to(engine.device), model.data.store, request),
        request.eligible.seen,
    )
    if supplied is None and len(times := replay_times(model, events)) > 1:
        window = f"{in_words}, sent live, with lists that hold for {format_duration(model.clock.horizon)}"
        with collecting_notes():  # the request's own have been given
            checkpoints = replayed(engine, events, times, ask)
            evaluation = compare(chain([next(checkpoints, once)], checkpoints), request.k, window, others, seen)
        evaluation = with_side_results(evaluation, {NOT_RENEWED: once}, seen)
    else:
        evaluation = compare([once], request.k, window, others, seen)
    return replace(evaluation, goal=events.grading.goal_in_words)


def _within_visits(queries: Queries, later: EventLog, place: Tensor, n_items: int) -> tuple[Queries, EventLog]:
    """With each visit's events before `place` in the history, and the next goal events as the answers."""
    everybody = torch.arange(later.n_users)
    so_far, rest = (
        later.histories(everybody, stop=place),
        standing_events(later.histories(everybody, place, later.lengths)),
    )
    history = standing_events(queries.history.followed_by(so_far.keep(so_far.item < n_items)))
    return replace(queries, history=history), rest.keep(next_goal_basket(rest) & lookup(place > 0, rest.user))


def _refuse_training_events(model: Model, table: Table, later: EventLog, known: EventLog, timed: bool) -> None:
    """`known` holds the same users as `later`."""
    if not timed and model.schema.has_funnel:  # to buy what one has carted is no repeat
        later, known = later.final_events(), known.final_events()
    known_pairs, later_pairs = pair_key(known.user, known.item), pair_key(later.user, later.item)
    if timed:
        now = latest_time(model.log.time)
        # Events beyond the clock, or exactly on it, are old only if the model has them.
        edge = known.time >= now
        held = torch.isin(later_pairs, known_pairs[edge]) & torch.isin(later.time, known.time[edge])
        n_old = int(((later.time < now) | held).sum())
        problem = f"{n_old:,} events from the time that the model was trained on, which ends at {format_time(now)}"
    else:
        n_old = _count_known(model, later, known, torch.isin(later_pairs, known_pairs))
        problem = f"{n_old:,} events that the model was trained on"
    if n_old:
        remedy = (
            "Pass later events only" if timed or not model.schema.timed else f"Pass later events, with their {TIME}"
        )
        raise RefusedError(
            f"{table.name} holds {problem}.\nThe model would be graded on answers it has seen. {remedy}."
        )


def _count_known(model: Model, later: EventLog, known: EventLog, repeated: Tensor) -> int:
    """With no times to go by, old events show as far more repeats than this log's users make."""
    usual = model.data.findings.repeat_share
    if not model.schema.repeats:
        return int(repeated.sum()) if repeated.float().mean() > 2 * usual + 0.01 else 0
    # Where users repeat, the mark of an old export is that it holds each of a user's events again.
    covered = torch.isin(pair_key(known.user, known.item), pair_key(later.user, later.item))
    whole = torch.bincount(known.user[covered], minlength=known.n_users) == known.lengths
    telling = known.lengths >= LEAST_SHARED_EVENTS
    whole &= telling & (later.lengths >= known.lengths)
    return int(known.lengths[whole].sum()) if whole.sum() > telling.sum() / 2 else 0


def _read_lists(table: Table, users: pa.Array, items: IdMap, k: int) -> Tensor:
    """[users, k] from someone else's recommendations, by rank, else by score, else in the file's order."""
    user_ids, item_ids = (
        id_text(table.column(name), table.where(name)) for name in (id_column(table, USER), id_column(table, ITEM))
    )
    user = places_among(users, user_ids)
    if not (user >= 0).any():
        raise InputError(f'{table.name} has no list for any user of the events, such as "{users[0]}". Check its ids.')
    item = items.extended(item_ids).rows(item_ids)
    order = torch.arange(len(table))
    for name, sign in (("score", -1), ("rank", 1)):
        if column := table.find(name):
            values = torch.from_numpy(sign * strict_numbers(table.column(column), table.where(column), None))
            order = order[values[order].argsort(stable=True)]
    user, item = user[order], item[order]
    counts = (occurrences(pair_key(user, item)) == 0) & (user >= 0)  # an item counts once per list
    return best_items(user[counts], item[counts], torch.zeros(int(counts.sum())), len(users), k)
