"""A model in words: what was read, and what was learnt."""

from collections.abc import Iterable, Iterator

from recsys.data.dataset import Dataset
from recsys.data.features import FeatureSet
from recsys.data.values import format_time
from recsys.index.build import RECALL_AT
from recsys.index.item_index import IndexFacts
from recsys.pipeline.model import Model
from recsys.progress import printable

Line = tuple[str, str]  # a topic, and what there is to say


def aligned(lines: Iterable[Line]) -> str:
    return "\n".join(f"  {topic:<13}{printable(text)}" for topic, text in lines)


def what_was_read(data: Dataset) -> Iterator[Line]:
    schema, findings, log, catalogue = data.schema, data.findings, data.log, data.items.in_catalogue
    span = "no timestamps, so row order is each user's order"
    if schema.timed:
        span = f"from {format_time(int(log.time.min()))} to {format_time(int(log.time.max()))}"
    yield "events", f"{len(log):,}, {span}"
    yield ("columns", ", ".join(role if role == name else f"{role} = {name}" for role, name in schema.columns.items()))
    for line in schema.grading.describe():
        yield "grading", line
    if findings.dropped_rows:
        yield ("dropped", ", ".join(f"{count:,} rows ({reason})" for reason, count in findings.dropped_rows.items()))
    yield "users", f"{len(data.users.ids):,}; features: {_features(schema.user_features)}"
    without_events = int(catalogue.clone().index_fill_(0, log.item, False).sum())
    counted = f"{int(catalogue.sum()):,}" + f", {without_events:,} of them without events" * bool(without_events)
    yield "items", f"{counted}; features: {_features(schema.item_features)}"
    if outside := int((~catalogue[log.item]).sum()):
        yield "history only", f"{outside:,} events are on items outside the catalogue"
    if findings.unused_columns:
        yield "unused", ", ".join(f"{name} ({reason})" for name, reason in findings.unused_columns.items())
    rule = "seen items may be recommended again" if schema.repeats else "seen items are left out"
    yield "repeats", f"{findings.repeat_share:.1%} of events come back to an item; {rule}"


def what_was_learnt(model: Model) -> Iterator[Line]:
    tower, ranker = model.config.tower, model.config.ranker
    popular = "trending" if model.clock.timed else "popular"
    sources = f"co-visitation, {popular} items" + ", own items" * model.schema.repeats
    yield "retrieval", f"two towers ({tower.width} wide, over the last {tower.history} events), {sources}"
    yield "index", describe_index(model.index.facts)
    parts = "xDeepFM + CAN" if ranker.can_orders else "xDeepFM"
    if not model.record.fields_helped:
        parts += " (on its signals alone, as the fields, the CIN and CAN did not help)"
    reason = "re-ranking did not help" if model.record.ranker_curve else "the log is too small to learn one"
    yield ("ranker", f"{parts} over the best {ranker.candidates} candidates" if model.ranker else f"none: {reason}")


def describe_index(facts: IndexFacts) -> str:
    if facts.kind == "exact":
        return f"exact, over {facts.n_items:,} items (recall@{RECALL_AT} 1.000)"
    return (
        f"approximate, over {facts.n_items:,} items, searching {facts.probes:,} of {facts.n_lists:,} lists "
        f"(recall@{RECALL_AT} {facts.recall:.3f} against exact search)"
    )


def _features(features: FeatureSet) -> str:
    return ", ".join(f"{feature.name} ({feature.type})" for feature in features.features) or "none"
