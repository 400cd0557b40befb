"""Scoring with a trained ranker: the CIN is folded once, and each item's part is computed when first needed."""

import threading
from contextlib import nullcontext

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.ranking.can import CoAction
from recsys.ranking.coactions import Kernel
from recsys.ranking.inputs import ItemInputs, RankerInputs
from recsys.ranking.ranker import ItemParts, Ranker
from recsys.tensors.ragged import lookup, true_at


class Scorer:
    @torch.inference_mode()
    def __init__(self, ranker: Ranker, items: ItemInputs, config: RankerConfig) -> None:
        self.ranker, self.items = ranker.eval(), items
        self.folded = ranker.xdeepfm.fold()
        self.needs_fields = not ranker.xdeepfm.reads_signals_alone(ranker.shape.pair_signals)
        self.coact: Kernel = CoAction.gathered
        self.reduced = config.precision == "bfloat16"
        if config.fused_can and items.id_row.is_cuda:
            from recsys.ranking.can_kernel import fused_coaction

            self.coact = fused_coaction
        first = torch.zeros(1, dtype=torch.long, device=items.id_row.device)
        n_items = len(items.id_row)
        # Untouched pages cost nothing, so one user's list never pays for a million items.
        self.parts: ItemParts = self._compute(first).map(lambda part: part.new_empty(n_items, *part.shape[1:]))
        self.ready = torch.zeros(n_items, dtype=torch.bool, device=first.device)
        self.lock = threading.Lock()

    @torch.inference_mode()
    def __call__(self, requests: RankerInputs) -> Tensor:
        if self.needs_fields:
            self._prepare(torch.cat([requests.candidates.flatten(), requests.history.flatten()]).clamp_(min=0))
        with torch.autocast(self.ready.device.type, torch.bfloat16) if self.reduced else nullcontext():
            if self.needs_fields:
                scores: Tensor = self.ranker(self.folded, requests, self.parts, self.coact)
            else:
                scores = self.ranker.by_signals(requests)
        return scores.masked_fill_(requests.candidates < 0, -torch.inf)

    def _prepare(self, needed: Tensor) -> None:
        if len(missing := true_at(~lookup(self.ready, needed))):
            with self.lock:
                for rows in lookup(needed, missing).unique().split(4096):
                    for stored, computed in zip(self.parts.leaves(), self._compute(rows).leaves(), strict=True):
                        stored.index_copy_(0, rows, computed)
                    self.ready[rows] = True

    def _compute(self, rows: Tensor) -> ItemParts:
        return self.ranker.item_parts(self.folded, self.items.take(rows))
