"""Scoring with a trained ranker: the CIN is folded once, and each item's part is kept once it has been computed."""

import threading
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.device import at_once, fits_beside_batches
from recsys.ranking.inputs import ItemInputs, RankerInputs
from recsys.ranking.ranker import PLAIN, ItemParts, Kernels, Ranker
from recsys.tensors.ragged import lookup, true_at

ITEMS_AT_ONCE = 4096
WHOLE_TILE = 64  # rows; a matrix product rounds those that are left over differently


class Scorer:
    @torch.inference_mode()
    def __init__(self, ranker: Ranker, items: ItemInputs, config: RankerConfig) -> None:
        self.ranker, self.items, self.device = ranker.eval(), items, items.id_row.device
        self.folded = ranker.xdeepfm.fold()
        self.needs_fields = not ranker.xdeepfm.reads_signals_alone(ranker.shape.pair_signals)
        self.reduced = config.precision == "bfloat16"
        self.kernels = _fused() if config.fused_can and items.id_row.is_cuda else PLAIN
        self.parts: ItemParts | None = None  # of every item, unless they would crowd a GPU
        self.missing: Tensor | None = None  # marks those among them that are yet to be computed
        self.lock = threading.Lock()
        first, n_items = self._compute(items.id_row.new_zeros(1)), len(items.id_row)
        if self.needs_fields and fits_beside_batches(
            n_items * sum(part.nbytes for part in first.leaves()), self.device
        ):
            self.parts = first.map(lambda part: part.new_empty(n_items, *part.shape[1:]))
            self.missing = torch.ones(n_items, dtype=torch.bool, device=self.device)

    @torch.inference_mode()
    def __call__(self, requests: RankerInputs) -> Tensor:
        parts = self.parts
        # A batch has histories of like length, and CAN's cost is by that length.
        if self.needs_fields and self.device.type == "cpu" and requests.history.shape[0] > 1:
            longest = int(requests.history.amax(dim=0).ge(0).sum())
            requests = replace(requests, history=requests.history[:, : max(longest, 1)])
        if parts:
            self._prepare(parts, requests)
        elif self.needs_fields:
            requests, parts = self.ranker.with_own_items(self.folded, requests, self.items)
        with torch.autocast(self.device.type, torch.bfloat16) if self.reduced else nullcontext():
            if parts:
                scores: Tensor = self.ranker(self.folded, requests, parts, self.kernels)
            else:
                scores = self.ranker.by_signals(requests)
        return scores.masked_fill_(requests.candidates < 0, -torch.inf)

    def _prepare(self, parts: ItemParts, requests: RankerInputs) -> None:
        if (missing := self.missing) is None:
            return
        if missing.is_cuda:  # it would be waited for to tell which are needed
            self._fill(parts, missing, true_at(missing))
            self.missing = None
            return
        # Untouched pages cost nothing, so one user's list never pays for a million items.
        needed = torch.cat([requests.candidates.flatten(), requests.history.flatten()]).clamp_(min=0)
        if len(places := true_at(lookup(missing, needed))):
            self._fill(parts, missing, lookup(needed, places).unique())

    def _fill(self, parts: ItemParts, missing: Tensor, items: Tensor) -> None:
        """Which items come together is up to the threads, and must not change a score's last bits."""
        items = torch.cat([items, items[:1].repeat(-len(items) % WHOLE_TILE)])
        with self.lock:
            for rows in items.split(at_once(ITEMS_AT_ONCE, self.device, megabytes=512)) if len(items) else ():
                for stored, computed in zip(parts.leaves(), self._compute(rows).leaves(), strict=True):
                    stored.index_copy_(0, rows, computed)
                missing.index_fill_(0, rows, False)

    def _compute(self, rows: Tensor) -> ItemParts:
        return self.ranker.item_parts(self.folded, self.items.take(rows))


def _fused() -> Kernels:
    from recsys.ranking.can_kernel import fused_coaction
    from recsys.ranking.xdeepfm_kernel import fused_pairs

    return Kernels(fused_coaction, fused_pairs)
