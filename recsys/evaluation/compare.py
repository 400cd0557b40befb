"""Our lists beside the baselines', on the same users and the same later events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from recsys.config import Seen
from recsys.data.log import Clock
from recsys.data.schema import Schema
from recsys.data.shards import shards
from recsys.data.store import EventStore
from recsys.device import at_once
from recsys.evaluation import metrics
from recsys.evaluation.baselines import baseline_lists, in_best_form
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth
from recsys.index.exact import exact_search
from recsys.index.scope import Scope
from recsys.model.record import (
    EVERYBODY,
    FIRST_TIME,
    OURS,
    REMINDERS,
    REPEATS,
    RETRIEVAL,
    UNSTEERED,
    Evaluation,
    Result,
)
from recsys.nn.gather import gather_dot
from recsys.pipeline.request import Request
from recsys.pipeline.stages import Pipeline
from recsys.pipeline.steering import ItemValue
from recsys.retrieval.towers import UserTower
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup, true_at
from recsys.tensors.selection import best_first

USERS_AT_ONCE = 256


def holdout_lists(pipeline: Pipeline, holdout: Holdout, k: int, rerank: bool, seen: Seen | None = None) -> Tensor:
    """[B, k] items, filled with -1."""
    items = pipeline.lists(holdout.queries, pipeline.retriever.eligible(holdout.allowed, seen), k, rerank).item
    return functional.pad(items, (0, k - items.shape[1]), value=-1)


@torch.no_grad()
def tower_lists(tower: UserTower, vectors: Tensor, holdout: Holdout, clock: Clock, repeats: bool, k: int) -> Tensor:
    """[B, k] items by the towers alone: no other source, and no ranker."""
    scope, order, lists = Scope(holdout.allowed, vectors), holdout.queries.history.lengths.argsort(stable=True), []
    for rows in order.split(at_once(USERS_AT_ONCE, vectors.device)):
        batch = holdout.queries.take(rows)
        users = tower.embed(batch.history, batch.features, vectors, clock)
        found = exact_search(users, k, scope, None if repeats else batch.history)
        scores = gather_dot(users, vectors, found.clamp(min=0)).masked_fill(found < 0, -torch.inf)
        lists.append(found.gather(1, best_first(scores, found, k)))
    return torch.cat(lists)[order.argsort()]


@dataclass(frozen=True)
class Checkpoint:
    """The system at one time, and the requests of that time."""

    pipeline: Pipeline
    holdout: Holdout
    known: EventStore  # the events up to then
    request: Request | None = None  # whose rules steer our lists


@dataclass(frozen=True)
class _Outcome:
    lists: dict[str, Tensor]  # ours
    baselines: dict[str, Tensor]
    segments: dict[str, Truth]
    found: Tensor  # [B]: the recall of the candidates
    n_candidates: int
    item_users: Tensor
    allowed: Tensor
    value: ItemValue | None


def compare(
    moments: Iterable[Checkpoint], k: int, window: str, others: Mapping[str, Tensor], seen: Seen | None = None
) -> Evaluation:
    """A user who asks at two moments counts as two. `others` are more lists to judge, by name."""
    outcomes = [_outcome(moment, k, seen) for moment in moments]
    last = outcomes[-1]
    segments = {name: Truth.join([outcome.segments[name] for outcome in outcomes]) for name in last.segments}
    baselines = in_best_form(_joined([outcome.baselines for outcome in outcomes]), segments[EVERYBODY])
    lists = {**_joined([outcome.lists for outcome in outcomes]), **baselines, **others}
    surprise = -((last.item_users + 1) / (last.item_users.sum() + len(last.item_users))).log2()
    results = []
    for segment, truth in segments.items():
        results += _results(segment, lists, truth, surprise, last.allowed, last.value)
    found = torch.cat([outcome.found for outcome in outcomes])
    return Evaluation(k, window, last.n_candidates, float(found.mean()), tuple(results))


def with_side_results(
    evaluation: Evaluation, checkpoints: Mapping[str, Checkpoint], seen: Seen | None = None
) -> Evaluation:
    """With a segment for each of these other kinds of request."""
    results = list(evaluation.results)
    for segment, checkpoint in checkpoints.items():
        results += (
            replace(result, segment=segment) for result in compare([checkpoint], evaluation.k, "", {}, seen).overall
        )
    return replace(evaluation, results=tuple(results))


def _outcome(moment: Checkpoint, k: int, seen: Seen | None) -> _Outcome:
    pipeline, holdout, known = moment.pipeline, moment.holdout, moment.known
    counts = (shard.interactions.log.users_per_item(len(holdout.allowed)) for shard in shards(known))
    item_users = reduce(torch.add, counts).to(holdout.allowed.device)
    candidates = holdout_lists(pipeline, holdout, max(pipeline.n_candidates, k), rerank=False, seen=seen)
    lists = {OURS: candidates[:, :k]}
    if (request := moment.request) and (request.offset or request.steering.is_chosen or request.steering.caps):
        lists = _steered(pipeline, holdout, request)
    elif pipeline.scorer:
        lists = {OURS: holdout_lists(pipeline, holdout, k, rerank=True, seen=seen), RETRIEVAL: candidates[:, :k]}
    return _Outcome(
        value=request.steering.value if request else None,
        lists=lists,
        baselines=baseline_lists(pipeline, known, holdout, k, seen or pipeline.schema.seen),
        segments=dict(_segments(holdout, item_users, pipeline.schema)),
        found=metrics.recall(holdout.truth.hits(candidates), holdout.truth.counts),
        n_candidates=candidates.shape[1],
        item_users=item_users,
        allowed=holdout.allowed,
    )


def _steered(pipeline: Pipeline, holdout: Holdout, request: Request) -> dict[str, Tensor]:
    """Our lists as they would be served, and as they would be without the rules that were chosen."""
    steering, offset = request.steering, request.offset
    ways = {OURS: (True, steering, offset)}
    ways |= {UNSTEERED: (True, steering.unchosen, 0)} if offset or steering.is_chosen else {}
    ways |= {RETRIEVAL: (False, steering, offset)} if pipeline.scorer else {}
    return {
        name: pipeline.lists(holdout.queries, request.eligible, skipped + request.k, rerank, rules).item[:, skipped:]
        for name, (rerank, rules, skipped) in ways.items()
    }


def _joined(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0] if all(name in part for part in parts)}


def _results(
    segment: str, lists: Mapping[str, Tensor], truth: Truth, surprise: Tensor, allowed: Tensor, value: ItemValue | None
) -> list[Result]:
    if not len(users := true_at(truth.counts > 0)):
        return []
    ours, results = metrics.ndcg(truth.hits(lists[OURS][users], users), truth.counts[users]), []
    for name, items in lists.items():
        result = _result(name, segment, items := items[users], users, truth, ours, surprise, allowed)
        if value:
            taken = items[truth.hits(items, users) & (items < len(value.amounts))]
            result = replace(result, revenue=float(value.amounts[taken].double().sum()) / len(users))
        results.append(result)
    return results


def paired_interval(differences: Tensor) -> tuple[float, float, float]:
    """The mean, and its 95% interval by Student's t. With one user, any difference in NDCG is possible."""
    from scipy.special import stdtrit

    mean, n_users = float(differences.double().mean()), len(differences)
    if n_users < 2:
        return mean, -1.0, 1.0
    margin = float(stdtrit(n_users - 1, 0.975)) * float(differences.double().std()) / n_users**0.5
    return mean, mean - margin, mean + margin


def _segments(holdout: Holdout, item_users: Tensor, schema: Schema) -> Iterator[tuple[str, Truth]]:
    """Each segment keeps part of the truth. The lists stay the ones that users would get."""
    truth, history = holdout.truth, holdout.queries.history
    user, item = split_key(truth.keys)
    known_item = (item < len(item_users)) & (lookup(item_users, item.clamp(max=len(item_users) - 1)) > 0)
    splits = {("known users", "new users"): lookup(history.lengths, user) > 0, ("known items", "new items"): known_item}
    if schema.offers_own_items:
        splits[REMINDERS if schema.has_funnel else REPEATS, FIRST_TIME] = torch.isin(
            truth.keys, pair_key(history.user, history.item)
        )
    yield EVERYBODY, truth
    for (inside, outside), wanted in splits.items():
        yield inside, truth.where(wanted)
        yield outside, truth.where(~wanted)


def _result(
    name: str, segment: str, items: Tensor, users: Tensor, truth: Truth, ours: Tensor, surprise: Tensor, allowed: Tensor
) -> Result:
    hits, counts = truth.hits(items, users), truth.counts[users]
    measures = (metrics.ndcg, metrics.recall, metrics.hit_rate, metrics.average_precision)
    ndcg, recall, hit_rate, precision = (float(measure(hits, counts).double().mean()) for measure in measures)
    shown = items[(items >= 0) & (items < len(allowed))]
    coverage = float(allowed[shown.unique()].sum() / allowed.sum().clamp(min=1))
    novelty = float(surprise[shown].sum() / max(len(shown), 1))
    lead, low, high = paired_interval(ours - metrics.ndcg(hits, counts))
    return Result(
        recommender=name,
        segment=segment,
        users=len(users),
        ndcg=ndcg,
        recall=recall,
        hit_rate=hit_rate,
        map=precision,
        coverage=coverage,
        novelty=novelty,
        lead=lead,
        lead_low=low,
        lead_high=high,
    )
