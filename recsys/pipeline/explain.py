"""Why an item is on a list, found by leaving each part of the request out and scoring again."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.device import CPU
from recsys.errors import InputError
from recsys.ingest.kinds import ACTION_BITS, Action, is_kind
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.moves import moves
from recsys.pipeline.request import Request, UserBatch
from recsys.signals.batch import Queries
from recsys.tensors.ragged import lookup, offsets_of
from recsys.tensors.selection import best_first

MAX_EXPLAINED_USERS, MAX_EXPLAINED_K = 100, 200
HISTORY_ITEMS, HISTORY_EVENTS = 64, 5000  # the latest of each
REASONS_FOR, REASONS_AGAINST = 3, 1
YARDSTICK_ITEMS = 100
LEAST_EFFECT = 1e-3
_CAUSE = pa.struct({"kind": pa.string(), "name": pa.string(), "title": pa.string()})
REASON = pa.struct([*_CAUSE, ("effect", pa.float32()), ("text", pa.string())])
_VERBS = {Action.GOOD_RATING: "liked", Action.SAVE: "saved", Action.INTENT: "carted", Action.VIEW: "viewed"}
_VERBS |= {Action.CONVERSION: "took", Action.REJECTION: "disliked", Action.BAD_RATING: "disliked"}


@dataclass(frozen=True)
class Cause:
    kind: str
    name: str
    title: str | None
    helping: str  # in words
    hurting: str


def explained(engine: Engine, people: UserBatch, request: Request, titles: bool) -> pa.Table:
    """The lists, with each item's `retrieval_rank`, `reasons` and `moves`."""
    if len(people) > MAX_EXPLAINED_USERS or request.offset + request.k > MAX_EXPLAINED_K:
        raise InputError(f"Explanations are for up to {MAX_EXPLAINED_USERS} users, and ranks up to {MAX_EXPLAINED_K}.")
    lists = engine.lists(people, request)
    rows = engine.rows("user_id", people.ids, lists, engine.unknown_users(people), titles, request.offset)
    ranks: list[int] = []
    reasons = [pa.array([], pa.list_(REASON))]
    for place, listed in enumerate(lists.item[:, request.offset :]):  # each person's variants are already a full batch
        if len(listed := listed[listed >= 0].to(engine.device)):
            query = engine.queries(people.take(torch.tensor([place])), request).to(engine.device)
            rank, effects, causes = _effects(engine, query, request, listed)
            ranks += rank.tolist()
            reasons.append(_strongest(effects.cpu(), causes))
    rows = rows.append_column("retrieval_rank", pa.array(ranks, pa.int64()))
    rows = rows.append_column("reasons", pa.concat_arrays(reasons))
    return rows.append_column("moves", moves(engine, people, request, lists))


def _strongest(effects: Tensor, causes: list[Cause]) -> pa.Array:
    """Each item's reasons, from its row of `effects`."""
    effects, order = effects.sort(dim=1, descending=True, stable=True)
    place = torch.arange(len(causes))
    helps = (place < REASONS_FOR) & (effects >= LEAST_EFFECT)
    shown = helps | ((place >= len(causes) - REASONS_AGAINST) & (effects <= -LEAST_EFFECT))
    cause, effect = order[shown].numpy(), effects[shown].numpy()
    described = pa.array(list(map(vars, causes)), _CAUSE).take(cause)
    words = pa.array([text for entry in causes for text in (entry.helping, entry.hurting)], pa.string())
    parts = [*described.flatten(), pa.array(effect), words.take(2 * cause + (effect < 0))]
    ends = offsets_of(shown.sum(dim=1)).int().numpy()
    return pa.ListArray.from_arrays(ends, pa.StructArray.from_arrays(parts, fields=list(REASON)))


def _effects(engine: Engine, query: Queries, request: Request, listed: Tensor) -> tuple[Tensor, Tensor, list[Cause]]:
    """Each listed item's rank before re-ranking, how much each cause adds to it [k, causes], and the causes."""
    model, pipeline, k = engine.model, engine.pipeline.at(request.at), request.longest
    features = model.schema.query_features
    rivals = pipeline.lists(query, request.eligible, max(pipeline.n_candidates, k), rerank=False).item[0]
    items = torch.cat([listed, rivals[(rivals >= 0) & ~torch.isin(rivals, listed)]])[None]
    before = best_first(pipeline.scores(query, request.eligible, items, False), items, items.shape[1])
    # The candidates are alike, so against them alone, whatever brought them all would seem to do nothing.
    allowed = request.eligible.scope.items
    others = allowed[:: len(allowed) // YARDSTICK_ITEMS + 1]
    others = others[~torch.isin(others, torch.cat([items[0], query.history.item]))]
    items = torch.cat([items, others[None]], dim=1)

    newest_first = query.history.item.flip(0).cpu().numpy()
    had = torch.from_numpy(newest_first[np.sort(np.unique(newest_first, return_index=True)[1])[:HISTORY_ITEMS]])
    causes = _item_causes(model, query.history.to(CPU), had) + _feature_causes(model.schema)
    # Variant 0 leaves nothing out; then come the history's items, and then the features.
    left_out = torch.cat([had.new_tensor([-1]), had, had.new_full((len(features),), -1)]).to(items.device)
    hidden = torch.eye(len(left_out), dtype=torch.bool, device=items.device)[:, 1 + len(had) :]
    query = replace(query, history=query.history.recent(HISTORY_EVENTS))
    variants = query.take(torch.zeros_like(left_out))

    def without(log: EventLog) -> EventLog:
        return log.keep(log.item != lookup(left_out, log.user))

    # A seen item must not become a rival by being left out.
    banned = pipeline.retriever.forbidden(variants, request.eligible)
    variants = replace(variants.with_logs(without), features=features.hiding(variants.features, hidden), banned=banned)
    scores = pipeline.by_query(
        lambda rows, batch: pipeline.scores(batch, request.eligible, items.expand(len(rows), -1), request.rerank),
        variants,
    )
    # Scores are relative, so an effect is the change in an item's lead over the average of the rest.
    leads = (scores - scores.mean(dim=1, keepdim=True))[:, : len(listed)]
    return before[0].argsort()[: len(listed)] + 1, (leads[:1] - leads[1:]).T, causes


def _item_causes(model: Model, history: EventLog, items: Tensor) -> list[Cause]:
    """An item is told by the latest of the user's events on it, where a view gives way to anything stronger."""
    weight = torch.arange(len(history)) + len(history) * ~is_kind(history.code, "view", "other")
    telling = torch.where(history.item == items[:, None], weight, -1).argmax(dim=1) if len(items) else items
    actions, causes = (history.code[telling] & ACTION_BITS).tolist(), []
    for id, title, action in zip(
        model.items.ids.text(items).to_pylist(), model.titles(items.numpy()).to_pylist(), actions, strict=True
    ):
        verb, name = _VERBS.get(action, "met"), title or id
        # What somebody tried says something of their taste, whatever they thought of it.
        helping = f"They tried {name}, though they disliked it" if verb == "disliked" else f"They {verb} {name}"
        causes.append(Cause("item", id, title, helping, f"Less likely, as they {verb} {name}"))
    return causes


def _feature_causes(schema: Schema) -> list[Cause]:
    whose = [("feature", "their")] * len(schema.users.features)
    whose += [("context", "the request's")] * len(schema.request_context)
    return [
        Cause(kind, name, None, f"It suits {owner} {name}", f"Less likely, given {owner} {name}")
        for name, (kind, owner) in zip(schema.query_features.names, whose, strict=True)
    ]
