"""Refusing a training whose data lacks much of what the model that it would replace has."""

from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.dating import TIME_SAMPLE
from recsys.data.growth import clock_of
from recsys.data.schema import Schema
from recsys.errors import RefusedError
from recsys.ingest.inference import EMPTY
from recsys.ingest.roles import TIME, USER
from recsys.ingest.tables import plain
from recsys.ingest.text_model import SUFFIX
from recsys.ingest.times import DAY, format_time
from recsys.model.model import Model
from recsys.updating.catalogue import catalogue_loss

MAX_LOSS = 0.2  # of the events in the time that both logs cover, or of the described users
LEAST_OF_LAST_TRAINING = 0.5
# A log may end this much earlier: the nightly export reaches back that far.
MOST_LAG, MOST_LAG_SHARE = 2 * DAY, 0.1
FEW_EVENTS, FEW_EVENTS_SHARE = 100, 0.05
MEANINGFUL_ROLES = (USER, TIME, "event_type", "rating", "label", "weight", "session_id")


def check_replacement(current: Model, data: Dataset, n_in_journal: int) -> None:
    """`n_in_journal` of the current model's events are not lost, as the next update adds them again."""
    problems = [*_lost_columns(current.schema, data), *_lost_rows(current, data)]
    problems += islice(_lost_events(current, data, n_in_journal), 1)
    if problems:
        raise RefusedError(
            "The new data looks like an accident, so the current model stays:\n"
            + "".join(f"  It {problem}.\n" for problem in problems)
            + "Check that the exports are whole and recent. If they are right, add --force; or for other data, --fresh."
        )


def _lost_columns(old: Schema, data: Dataset) -> Iterator[str]:
    new = data.schema
    for role in MEANINGFUL_ROLES:
        if role in old.columns and role not in new.columns and new.settings.columns.get(role) != "":
            yield f'lacks the events\' column "{old.columns[role]}"'
    for noun, before, after in (("item", old.items, new.items), ("user", old.users, new.users)):
        unused = (name for name, reason in data.findings.unused_columns.items() if reason != EMPTY)
        there = {*map(plain, unused), *(plain(column.name) for column in after.columns)}
        if lost := [name for name in before.features.names if plain(name.removesuffix(SUFFIX)) not in there]:
            yield f"lacks the {noun} features {', '.join(lost)}"


def _lost_rows(current: Model, data: Dataset) -> Iterator[str]:
    if current.schema.has_catalogue:
        rows = data.items.ids.rows(current.items.ids.all_text())
        stays = data.items.in_catalogue[rows] & (rows >= 0) & data.schema.has_catalogue
        if loss := catalogue_loss(current.on_offer, stays):
            yield loss
    before, after = (part.users.described_rows(part.schema.users.features) for part in (current.data, data))
    if 0 < len(after) < (1 - MAX_LOSS) * len(before) and data.findings.described_users is not None:
        yield f"has features for {len(after):,} users, in place of {len(before):,}"


def _lost_events(current: Model, data: Dataset, n_in_journal: int) -> Iterator[str]:
    old, new, n_trained = current.log, data.log, int(current.trained_lengths.sum())
    timed = current.schema.timed and data.schema.timed
    if len(new) + n_in_journal < (LEAST_OF_LAST_TRAINING if timed else 1 - MAX_LOSS) * n_trained:
        yield f"has {len(new):,} events, and the last training had {n_trained:,}"
    lengths = old.lengths
    if timed:
        end, now = clock_of(data).now, current.clock.now
        lag = min(MOST_LAG, MOST_LAG_SHARE * (now - int(old.time.min()))) if len(old) else 0
        n_old, n_beyond = _count(old.time <= now), _count((old.time > end + int(lag)) & (old.time <= now))
        if n_beyond - n_in_journal >= max(min(FEW_EVENTS, FEW_EVENTS_SHARE * n_old), 1):
            yield f"ends on {format_time(end)}, and the current model's on {format_time(now)}"
        # A window that rolls on loses its oldest events, and that is no accident.
        sample = new.time[:: len(new) // TIME_SAMPLE + 1]
        is_covered = (old.time >= sample.kthvalue(len(sample) // 100 + 1).values) & (old.time <= min(end, now))
        lengths = old.count_by_user(is_covered)
        if (n_shared := _count(new.time <= now)) + n_in_journal < (1 - MAX_LOSS) * _count(is_covered):
            yield f"has {n_shared:,} events in a time for which the current model has {_count(is_covered):,}"
    is_gone = (data.users.ids.rows(current.users.ids.all_text()) < 0) & (current.users.session == 0)
    if 2 * (lengths[is_gone].sum() - n_in_journal) > lengths.sum():
        yield f"lacks {_count(lengths[is_gone] > 0):,} of the users, or writes their ids another way"


def _count(marks: Tensor) -> int:
    return int(marks.count_nonzero())
