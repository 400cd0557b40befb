"""Which events still stand, once later ones have undone or overruled them."""

from functools import cache

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.ingest.kinds import ACTION_BITS, ACTIONS, Action, is_action, is_kind, kind_of
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import is_followed, lookup

_SETTLING = (*ACTIONS["undo"], *ACTIONS["rejection"], Action.GOOD_RATING, Action.SHOWN)
_RATINGS = (Action.GOOD_RATING, Action.BAD_RATING)
# Among one item's events at one moment, what it takes back comes before an undo.
_ORDER = ("shown", "other", "view", "intent", "conversion", "rejection", "undo")


def standing_events(log: EventLog) -> EventLog:
    stands = still_stands(log)
    return log if stands is None else log.keep(stands)


def still_stands(log: EventLog) -> Tensor | None:
    """[events], or None if all do. It looks at nothing but `log`, so a cut-off also cuts off later undos.

    An undo takes back the item's latest conversion, or every earlier intent, and then is gone itself.
    A rating replaces the one before, and a conversion lifts an earlier rejection.
    """
    if not is_action(log.code, *_SETTLING).any():
        return None
    moment = log.starts_basket.cumsum(0)
    order = (moment * len(_ORDER) + lookup(_ranks(log.code.device), log.code.long())).argsort(stable=True)
    keys, by_pair = lookup(pair_key(log.user, log.item), order).sort(stable=True)
    order = lookup(order, by_pair)
    code, moment, pair = lookup(log.code, order), lookup(moment, order), (keys != keys.roll(1)).cumsum(0)

    is_rating, converts = is_action(code, *_RATINGS), is_kind(code, "conversion")
    gone = is_kind(code, "undo", "shown") | (is_rating & is_followed(is_rating, pair))
    if is_kind(code, "undo").any():
        same_line = ((pair != pair.roll(1)) | (moment != moment.roll(1))).cumsum(0)
        cancelled = converts & is_followed(is_action(code, Action.CANCELLED_LINE), same_line)
        undone = cancelled | _is_undone(converts & ~gone & ~cancelled, is_action(code, Action.UNDO_CONVERSION), pair)
        # What led up to a returned purchase is no open interest either.
        gone |= undone | (is_kind(code, "view", "intent", "other") & is_followed(undone, pair))
        gone |= is_kind(code, "intent") & is_followed(is_action(code, Action.UNDO_INTENT), pair)
    gone |= is_kind(code, "rejection") & is_followed(converts & ~gone, pair)
    return torch.empty_like(gone).index_copy_(0, order, ~gone)


def _is_undone(converts: Tensor, undoes: Tensor, pair: Tensor) -> Tensor:
    """As with brackets: a conversion is undone if the balance falls below its own level later in its pair."""
    balance = (converts.long() - undoes.long()).cumsum(0) + pair * (2 * len(pair) + 1)
    return converts & (balance.flip(0).cummin(0).values.flip(0) < balance)


@cache
@torch.inference_mode(False)
def _ranks(device: torch.device) -> Tensor:
    return torch.tensor(
        [_ORDER.index(kind_of(min(code & ACTION_BITS, max(Action)))) for code in range(256)], device=device
    )
