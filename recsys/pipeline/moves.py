"""What moved an item to its rank: the ranker, or a rule. Each is left out in turn, and the list is made again."""

from dataclasses import replace

import pyarrow as pa
import torch

from recsys.pipeline.engine import Engine
from recsys.pipeline.lists import Lists
from recsys.pipeline.request import Request, UserBatch
from recsys.tensors.ragged import offsets_of

MOVE = pa.struct({"kind": pa.string(), "name": pa.string(), "rank_without": pa.int64(), "text": pa.string()})
_WITHOUT = {
    "ranker": "the ranker",
    "boost": "the boost {}",
    "value": "ranking by {}",
    "pin": "the pins",
    "diversity": "diversity",
    "explore": "exploration",
    "cap": 'the cap "{}"',
}


def moves(engine: Engine, people: UserBatch, request: Request, lists: Lists) -> pa.Array:
    """For each listed item, the causes without which it would have another rank. Null is one beyond those searched."""
    owner, place = (lists.item[:, request.offset :] >= 0).nonzero().unbind(1)
    item, rank = lists.item[owner, place + request.offset], place + request.offset + 1
    long = replace(request, k=max(request.longest, engine.pipeline.n_candidates), offset=0)
    others = [("ranker", "", replace(long, rerank=False))] if request.rerank and engine.pipeline.scorer else []
    others += [(kind, name, replace(long, steering=rest)) for kind, name, rest in request.steering.each_left_out()]
    without = rank.new_zeros(len(rank), len(others))
    for at, (_, _, other) in enumerate(others if len(rank) else ()):
        is_there = engine.lists(people, other).item[owner] == item[:, None]
        without[:, at] = (is_there.byte().argmax(dim=1) + 1) * is_there.any(dim=1)
    row, cause = (is_moved := without != rank[:, None]).nonzero().unbind(1)
    entries = [
        _move(others[at][0], others[at][1], then, now, long.k)
        for at, then, now in zip(cause.tolist(), without[row, cause].tolist(), rank[row].tolist(), strict=True)
    ]
    return pa.ListArray.from_arrays(offsets_of(is_moved.sum(dim=1)).to(torch.int32).numpy(), pa.array(entries, MOVE))


def _move(kind: str, name: str, without: int, rank: int, depth: int) -> dict[str, object]:
    cause = _WITHOUT[kind].format(name)
    text = f"{'Down' if without < rank else 'Up'} from {without} by {cause}"
    text = text if without else f"Not in the first {depth} without {cause}"
    return {"kind": kind, "name": name, "rank_without": without or None, "text": text}
