"""What an event means: its kind, and the finer action behind that."""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from recsys.config import Kind


class Action(IntEnum):
    """Model folders hold these numbers, so they must never change."""

    CONVERSION = 0
    INTENT = 1
    VIEW = 2
    OTHER = 3
    SHOWN = 4
    REJECTION = 5
    GOOD_RATING = 6  # a rating replaces the user's earlier one
    BAD_RATING = 7
    UNDO_CONVERSION = 8
    UNDO_INTENT = 9
    CANCELLED_LINE = 10  # an order line whose own status says so; it undoes no earlier order
    SAVE = 11  # an intent, but to a wish list, from which far fewer buy than from a cart


# An event's code is its action, with these bits.
ACTION_BITS = 15
GOAL = 16  # lists are made for such events
FINAL = 32  # the user is done with the item, unless people come back to it
PLAIN_CODE = Action.CONVERSION | GOAL | FINAL

ACTIONS: dict[Kind, tuple[Action, ...]] = {
    "conversion": (Action.CONVERSION, Action.GOOD_RATING),
    "intent": (Action.INTENT, Action.SAVE),
    "view": (Action.VIEW,),
    "other": (Action.OTHER,),
    "shown": (Action.SHOWN,),
    "rejection": (Action.REJECTION, Action.BAD_RATING),
    "undo": (Action.UNDO_CONVERSION, Action.UNDO_INTENT, Action.CANCELLED_LINE),
}
# The kinds that speak for an item, strongest first, and how much each counts unless the settings say otherwise.
GRADES: dict[Kind, float] = {"conversion": 1.0, "intent": 0.6, "view": 0.3, "other": 0.3}


def kind_of(action: int) -> Kind:
    return next(kind for kind, actions in ACTIONS.items() if action in actions)


def is_action(codes: Tensor, *actions: Action) -> Tensor:
    return _table(actions, codes.device).take(codes.long())


def is_kind(codes: Tensor, *kinds: Kind) -> Tensor:
    return is_action(codes, *(action for kind in kinds for action in ACTIONS[kind]))


def has_bit(codes: Tensor, bit: int) -> Tensor:
    return (codes & bit).bool()


@cache
@torch.inference_mode(False)
def _table(actions: tuple[Action, ...], device: torch.device) -> Tensor:
    return torch.tensor([code & ACTION_BITS in actions for code in range(256)], device=device)
