"""A model in words: what was read, and what was learnt."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.features import FeatureSet
from recsys.data.growth import clock_of
from recsys.data.prepare import Sources
from recsys.data.store import EventStore
from recsys.index.build import RECALL_AT
from recsys.index.item_index import IndexFacts
from recsys.ingest.kinds import GOAL, has_bit
from recsys.ingest.times import format_duration, format_time
from recsys.model.model import Model
from recsys.progress import printable
from recsys.retrieval.sources import TowerSource
from recsys.rules.steering import SteeringRules

Line = tuple[str, str]  # a topic, and what there is to say


def aligned(lines: Iterable[Line]) -> str:
    return "\n".join(f"  {topic:<13}{printable(text)}" for topic, text in lines)


def file_forms(sources: Sources) -> Iterator[Line]:
    for table in sources.tables:
        if table.form:
            yield "file", f"{table.name}: {table.form}"


def what_was_read(data: Dataset) -> Iterator[Line]:
    schema, findings, events, catalogue = data.schema, data.findings, data.events, data.items.in_catalogue
    per_item = events.total(lambda store: torch.bincount(store.interactions.log.item, minlength=len(catalogue)))
    n_events, passed, anonymous, n_goals, n_likes = events.total(_counts).tolist()
    span = "no timestamps, so row order is each user's order"
    clock = clock_of(data)
    if schema.timed and n_events:
        logs = (events.base.interactions.log, events.changed.interactions.log)
        first = min(int(log.time.min()) for log in logs if log)
        order = f" (dates are {schema.settings.date_order})" if schema.settings.date_order else ""
        span = f"from {format_time(first)} to {format_time(clock.now)}{order}"
    yield "events", f"{n_events:,}, {span}"
    if misdated := int(clock.is_misdated(data.events.timeline.times).sum()):
        yield "misdated", misdated_in_words(misdated)
    if (share := schema.settings.sample_events / max(len(events), 1)) < 1:
        yield "long log", f"it stays on disk, and the slower statistics come from {share:.0%} of the users"
    if turnover := schema.turnover:
        yield "turnover", f"half of what is popular changes in {format_duration(turnover.time)}"
    if passed:
        clicked = f"; {n_events / (n_events + passed):.1%} were clicked" * schema.labelled
        yield "not clicked", f"{passed:,} more rows were shown{clicked}"
    if anonymous:
        yield "no user", f"{anonymous:,} more events count toward popularity alone"
    yield "columns", ", ".join(role if role == name else f"{role} = {name}" for role, name in schema.roles.items())
    for line in schema.grading.describe():
        yield "kinds", line
    if schema.grading.event_types:
        yield "goal", f"{schema.grading.goal_in_words or schema.grading.goal} ({n_goals:,} events)"
    if schema.grading.describe() and (disliked := n_events - n_likes):
        yield "not likes", f"{disliked:,} events"
    if findings.dropped_rows:
        yield "dropped", counted_rows(findings.dropped_rows)
    if schema.order_lines:
        described = (f"{name} describes the {role.removesuffix('_id')}" for name, role in schema.order_lines.items())
        yield "order lines", f"{', '.join(described)}; the latest value counts"
    yield "users", f"{len(data.users.ids):,}; features: {_features(schema.users.features)}"
    without_events = int((catalogue & (per_item == 0)).sum())
    counted = f"{int(catalogue.sum()):,}" + f", {without_events:,} of them without events" * bool(without_events)
    yield "items", f"{counted}; features: {_features(schema.item_features)}"
    if schema.launch_column:
        yield "launches", f"{schema.launch_column} says when each item became available"
    if schema.request_context:
        yield "context", _features(schema.request_context)
    if schema.has_catalogue:
        outside = int(per_item[~catalogue].sum())
        rest = f"; the other {outside:,} count as history only" * bool(outside)
        yield "join", f"{1 - outside / max(n_events, 1):.1%} of the events are on items in the catalogue{rest}"
    if findings.described_users is not None:
        yield "join", f"{findings.described_users:,} users with events are in the user table"
    if findings.odd_values:
        yield "odd values", "; ".join(f"{name}: {words}" for name, words in findings.odd_values.items())
    if findings.unused_columns:
        yield "unused", ", ".join(f"{name} ({reason})" for name, reason in findings.unused_columns.items())
    rule = {"hide": "seen items are left out", "show": "seen items may be recommended again"}.get(schema.seen)
    if rule is None and schema.offers_own_items:
        rule = "a converted item is left out, unless people come back to it"
    rule = rule or "converted items are left out"
    yield "repeats", f"{findings.repeat_share:.1%} of the goal's events come back to an item; {rule}"


def _counts(store: EventStore) -> Tensor:
    """Of interactions, rows that were only shown, anonymous events, goal events and likes."""
    log = store.interactions.log
    marked = (int(values.count_nonzero()) for values in (has_bit(log.code, GOAL), log.grade))
    return torch.tensor([*(len(stored.log) for stored in store.all), *marked])


def misdated_in_words(count: int) -> str:
    return f"{count:,} events are dated far beyond the rest; they stay in their users' histories, but make no trend"


def counted_rows(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} rows ({reason})" for reason, count in dropped.items())


def what_was_learnt(model: Model) -> Iterator[Line]:
    tower, ranker = model.config.tower, model.config.ranker
    popular = "trending" if model.clock.timed else "popular"
    words = {
        "trending": f"{popular} items",
        "covisitation": "co-visitation",
        "content": "new items by their features",
        "repeat": "own items",
        "reminder": "reminders",
    }
    sources = ", ".join(words.get(name, name) for name in model.networks.plan.sources if name != TowerSource.name)
    yield "retrieval", f"two towers ({tower.width} wide, over the last {tower.history} events), {sources}"
    yield "index", describe_index(model.index.facts)
    extras = {"CAN": ranker.can_orders, "DIEN": ranker.dien, "Cartesian features": ranker.cartesian}
    parts = " + ".join(["xDeepFM", *(name for name, used in extras.items() if used)])
    if model.clicks:
        yield (
            "clicks",
            f"{parts} on the shown rows" if model.networks.click_ranker else "click rates alone, as the log is small",
        )
    if not model.record.fields_helped:
        parts += " (on its signals alone, as the fields, the CIN and CAN did not help)"
    reason = "re-ranking did not help" if model.record.ranker_curve else "the log is too small to learn one"
    yield (
        "ranker",
        f"{parts} over the best {ranker.candidates} candidates" if model.networks.ranker else f"none: {reason}",
    )
    if model.removed:
        yield "removed", f"{len(model.removed):,} items stay off every list"
    rules = model.config.rules
    standing = [*rules.where, *(f"at most {limit} per {name}" for name, limit in rules.max_per.items())]
    standing += [f"seen = {rules.seen}"] if rules.seen else []
    standing += SteeringRules.standing(rules).in_words() + [f"offset = {rules.offset}"] * bool(rules.offset)
    standing += [] if rules.only_items is None else [f"only {len(rules.only_items):,} listed items"]
    if standing := standing + [f"never {len(rules.exclude_items):,} listed items"] * bool(rules.exclude_items):
        yield "rules", "; ".join(standing)


def describe_index(facts: IndexFacts) -> str:
    if facts.kind == "exact":
        return f"exact, over {facts.n_items:,} items (recall@{RECALL_AT} 1.000)"
    return (
        f"approximate, over {facts.n_items:,} items, searching {facts.probes:,} of {facts.n_lists:,} lists "
        f"(recall@{RECALL_AT} {facts.recall:.3f} against exact search)"
    )


def _features(features: FeatureSet) -> str:
    return ", ".join(f"{feature.name} ({feature.type})" for feature in features.features) or "none"
