"""The users who are most likely to convert on an item."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.config import Seen
from recsys.errors import InputError, note
from recsys.pipeline.engine import Engine
from recsys.pipeline.histories import places_among
from recsys.pipeline.request import UserBatch
from recsys.shelves.prospects import Profiles
from recsys.tensors.ragged import true_at
from recsys.tensors.selection import best_first

COLUMNS = ("item_id", "user_id", "rank", "score", "source")
SOURCES = pa.array(["new_to_them", "met_before"])
USERS_AT_ONCE = 32_768


@torch.inference_mode()
def audience(engine: Engine, id: pa.Array, people: UserBatch, live: UserBatch, k: int, seen: Seen) -> pa.Table:
    """The best `k` of `people` for one item, with each one's chance. `live` are those of them with live events."""
    model, pipeline = engine.model, engine.pipeline
    if (item := int(model.items.ids.rows(id.cast(pa.large_string())))) < 0:
        raise InputError(f'The model does not know the item "{id[0]}". Add it first, with `recsys update --items`.')
    if not engine.shelves.audience.is_trained:
        note("The scores order the users, but are no true chances. For those, train again on a longer log.")
    chances = torch.cat([_chances(engine, part, item) for part in engine.profiles()])
    chance = torch.constant_pad_nd(chances, (0, 1))[people.rows]  # row -1 is for those whom only the journal knows
    has_met = torch.isin(people.rows, model.log.users_of(true_at(model.log.item == item)))
    places = true_at(has_met)
    met, is_hidden = _meetings(engine, people.take(places), item, seen)
    chance[places[is_hidden]], has_met[places] = -1, met
    if len(live):
        history, places = engine.queries(live).to(engine.device).history, places_among(people.text, live.text)
        has_met[places], is_hidden = _meetings(engine, live, item, seen)
        profiles = Profiles.of(history, pipeline.retriever.view, engine.products, pipeline.clock)
        chance[places] = _chances(engine, profiles, item).masked_fill(is_hidden, -1)
    best = best_first(chance[None], torch.arange(len(people))[None], min(k, int((chance >= 0).sum())))[0]
    columns = [id.take(np.zeros(len(best), int)), people.ids.take(best.numpy()), np.arange(len(best)) + 1]
    return pa.table([*columns, chance[best].numpy(), SOURCES.take(has_met[best].int().numpy())], COLUMNS)


def _chances(engine: Engine, profiles: Profiles, item: int) -> Tensor:
    parts = [
        engine.shelves.audience(profiles.of_pairs(users, torch.full_like(users, item), engine.item_demand))
        for users in torch.arange(profiles.log.n_users, device=engine.device).split(USERS_AT_ONCE)
    ]
    return torch.cat(parts).sigmoid().cpu()


def _meetings(engine: Engine, people: UserBatch, item: int, seen: Seen) -> tuple[Tensor, Tensor]:
    """Who has an event on the item, and from whom a list would hide it."""
    queries = engine.queries(people).with_logs(lambda log: log.keep(log.item == item))
    comes_back = engine.pipeline.retriever.comes_back
    hidden = queries.forbidden(seen, None if comes_back is None else comes_back.cpu())
    has_met = queries.history.lengths > 0
    return has_met, torch.zeros_like(has_met) if hidden is None else hidden.lengths > 0
