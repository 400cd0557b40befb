"""xDeepFM: a linear part, a CIN and a DNN, split so that the user's and the item's work is done once each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from recsys.nn.gather import gather_dot
from recsys.ranking import cin
from recsys.ranking.cin import CompressedInteractions
from recsys.tensors.containers import Rows
from recsys.tensors.ragged import lookup

LAYERED_PAIRS_AT_ONCE = 1024  # a layer holds [pairs, maps, fields, field width]


@dataclass(frozen=True)
class Sizes:
    user_fields: int
    item_fields: int
    field_width: int
    user_signals: int
    pair_signals: int


@dataclass(frozen=True)
class Side(Rows):
    """All that a user, or an item, contributes to its pairs."""

    crossed: Tensor  # [rows, K]; a user's dot product with an item's is the CIN plus their linear terms
    # Where the CIN cannot be folded, the linear terms are followed by the fields themselves.
    hidden: Tensor  # [rows, first DNN width]


class XDeepFM(nn.Module):
    def __init__(self, sizes: Sizes, cin_widths: Sequence[int], dnn_widths: Sequence[int], linear: bool = True) -> None:
        super().__init__()
        n_user = sizes.user_fields * sizes.field_width + sizes.user_signals
        self.n_user_signals, self.field_width = sizes.user_signals, sizes.field_width
        self.splits = [n_user, sizes.item_fields * sizes.field_width, sizes.pair_signals]
        self.cin = CompressedInteractions(sizes.user_fields, sizes.item_fields, cin_widths) if cin_widths else None
        self.layered = bool(self.cin and not self.cin.can_fold)
        widths = dnn_widths or [1]
        self.first = nn.Linear(sum(self.splits), widths[0])
        self.deeper = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in pairwise(widths))
        # The read-outs start at zero, so training starts from the base scores. A part that is off stays there.
        self.readout = nn.Parameter(torch.zeros(widths[-1]), requires_grad=bool(dnn_widths))
        self.linear = nn.Parameter(torch.zeros(sum(self.splits)), requires_grad=linear)

    def reference(self, user_fields: Tensor, user_signals: Tensor, item_fields: Tensor, pair: Tensor) -> Tensor:
        """[R]: the paper's form, with one row per pair."""
        inputs = torch.cat([user_fields.flatten(1), user_signals, item_fields.flatten(1), pair], dim=1)
        crossed = self.cin(torch.cat([user_fields, item_fields], dim=1)) if self.cin else 0
        return inputs @ self.linear + crossed + self._finish(self.first(inputs))

    def by_signals(self, user_signals: Tensor, pair: Tensor) -> Tensor:
        """[B, C] from the user's signals and the first of the pair's, with every other input left out."""
        of_user, of_pair = self._signal_columns(pair.shape[2])
        hidden = functional.linear(pair, self.first.weight[:, of_pair])
        hidden = hidden.add_(functional.linear(user_signals, self.first.weight[:, of_user], self.first.bias)[:, None])
        return pair @ self.linear[of_pair] + self._finish(hidden)

    @torch.no_grad()
    def mute_all_but_signals(self, n_pair_signals: int) -> None:
        """So that the full network starts from where `by_signals` has got to."""
        heard = self._is_signal(n_pair_signals)
        self.first.weight.mul_(heard * (len(heard) / heard.sum()) ** 0.5)

    @torch.no_grad()
    def scale_output(self, factor: float) -> None:
        for weights in (self.linear, self.readout, *(self.cin.readouts if self.cin else [])):
            weights.mul_(factor)

    def reads_signals_alone(self, n_pair_signals: int) -> bool:
        """Whether `by_signals` gives all that `forward` does."""
        muted, (of_user, _) = self._is_signal(n_pair_signals) == 0, self._signal_columns(n_pair_signals)
        readouts: Iterable[Tensor] = self.cin.readouts if self.cin else []
        unused = [self.first.weight[:, muted], self.linear[muted], self.linear[of_user], *readouts]
        return not any(weights.any() for weights in unused)

    def _is_signal(self, n_pair_signals: int) -> Tensor:
        marks = torch.zeros_like(self.linear)
        for columns in self._signal_columns(n_pair_signals):
            marks[columns] = 1
        return marks

    def _signal_columns(self, n_pair_signals: int) -> tuple[slice, slice]:
        n_user, n_item, _ = self.splits
        return slice(n_user - self.n_user_signals, n_user), slice(n_user + n_item, n_user + n_item + n_pair_signals)

    def fold(self) -> list[Tensor]:
        return self.cin.fold() if self.cin and not self.layered else []

    def users(self, folded: Sequence[Tensor], fields: Tensor, signals: Tensor) -> Side:
        linear, hidden = self._first_layer(torch.cat([fields.flatten(1), signals], dim=1), 0)
        crossed = [cin.user_vectors(folded, fields)] if folded else [fields.flatten(1)] * self.layered
        return Side(torch.cat([linear, torch.ones_like(linear), *crossed], dim=1), hidden + self.first.bias)

    def items(self, folded: Sequence[Tensor], fields: Tensor) -> Side:
        linear, hidden = self._first_layer(fields.flatten(1), 1)
        crossed = [cin.item_vectors(folded, fields)] if folded else [fields.flatten(1)] * self.layered
        return Side(torch.cat([torch.ones_like(linear), linear, *crossed], dim=1), hidden)

    def forward(self, users: Side, items: Side, candidates: Tensor, pair: Tensor) -> Tensor:
        """[B, C] for `candidates` [B, C], which are rows of `items`, and their signals `pair` [B, C, S]."""
        linear, hidden = self._first_layer(pair, 2)
        hidden = hidden.add_(lookup(items.hidden, candidates)).add_(users.hidden[:, None])
        cross = self._cross_by_layers if self.layered else gather_dot
        return linear.squeeze(2) + cross(users.crossed, items.crossed, candidates) + self._finish(hidden)

    def _cross_by_layers(self, users: Tensor, items: Tensor, candidates: Tensor) -> Tensor:
        assert self.cin
        items = lookup(items, candidates)
        users = users[:, None].expand(-1, candidates.shape[1], -1)
        fields = torch.cat([users[:, :, 2:], items[:, :, 2:]], dim=2).view(candidates.numel(), -1, self.field_width)
        crossed = torch.cat([self.cin(part) for part in fields.split(LAYERED_PAIRS_AT_ONCE)])
        return users[:, :, 0] + items[:, :, 1] + crossed.view(candidates.shape)

    def _first_layer(self, inputs: Tensor, part: int) -> tuple[Tensor, Tensor]:
        start, width = sum(self.splits[:part]), self.splits[part]
        linear, weight = self.linear.narrow(0, start, width), self.first.weight.narrow(1, start, width)
        return (inputs @ linear).unsqueeze(-1), functional.linear(inputs, weight)

    def _finish(self, hidden: Tensor) -> Tensor:
        for layer in self.deeper:
            hidden = layer(hidden.relu_())
        return hidden.relu_() @ self.readout
