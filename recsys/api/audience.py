"""An item's audience among all users, those of the journal included."""

import pyarrow as pa
import pyarrow.compute as pc
import torch

from recsys.api import inputs
from recsys.api.inputs import Id
from recsys.api.options import checked_seen
from recsys.api.users import UserLookup
from recsys.bundle.journal import LAST_PLACE
from recsys.errors import InputError
from recsys.pipeline.audience import audience
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import Filters, check_k

MAX_AUDIENCE = 100_000_000


def audience_of(engine: Engine, users: UserLookup, item: Id, k: int, seen: str | None) -> pa.Table:
    k, ids = check_k(k, MAX_AUDIENCE), inputs.distinct_items(engine.model, item)
    if len(ids) != 1:
        raise InputError(f"An audience is for one item, not {len(ids):,}.")
    people = users.everybody()
    active = users.journal.users(engine.model.journal_place, LAST_PLACE) if users.journal else people.text[:0]
    live = people.take(torch.tensor(pc.indices_nonzero(pc.is_in(people.text, active)).cast(pa.int64()).to_numpy()))
    rules = engine.request(filters=Filters(seen=checked_seen(seen)))
    return audience(engine, ids, people, users.with_live(live), k, rules.eligible.seen)
