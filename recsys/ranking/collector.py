"""What a ranker is told of a batch and its candidates, as of the request. Training and serving both ask here."""

import torch
from torch import Tensor

from recsys.data.log import Clock
from recsys.ranking.inputs import RankerInputs
from recsys.retrieval.retriever import Candidates, Retrieved
from recsys.signals.batch import CandidateItems, ItemView, Queries
from recsys.signals.click_rates import ITEM_LOGIT, USER_LOGIT, RecentShowings
from recsys.signals.group import SignalNames
from recsys.signals.reader import SignalReader
from recsys.signals.taste import Taste
from recsys.signals.tower import TOWER_SCORE
from recsys.tensors.named import NamedColumns

# How far a candidate is behind the best that retrieval found, by the blend's score and by the tower's.
GAPS = ("retrieval.blend_gap", "retrieval.tower_gap")
FAR_BEHIND = -1e4


class ListInputs:
    def __init__(self, view: ItemView, names: SignalNames) -> None:
        self.blend_names, self.n_items = names.blend, len(view.item_vectors)
        self.pair = SignalReader("pair", names.pair, view.statistics, view.schema, given=[names.blend, GAPS])
        self.user = SignalReader("user", names.user, view.statistics, view.schema)

    def __call__(self, retrieved: Retrieved, given: Candidates | None = None) -> RankerInputs:
        """For the retrieved candidates, or for `given` ones as if they stood among them."""
        batch, candidates = retrieved.batch, given or retrieved.candidates
        items, empty = CandidateItems(candidates.item, self.n_items, batch.clock.now), candidates.item < 0
        scores = self._scores(candidates)
        best = (self._scores(retrieved.candidates) if given else scores).amax(dim=1, keepdim=True)
        pair = self.pair(batch, items, given=[candidates.signals, scores - best])
        return RankerInputs(
            features=batch.queries.features,
            vectors=batch.user_vectors,
            history=batch.once(Taste.of).latest,
            user_signals=self.user(batch).tensor,
            candidates=candidates.item,
            base_scores=candidates.score.masked_fill(empty, 0),
            pair_signals=_cleared(pair.tensor, empty),
        )

    def _scores(self, candidates: Candidates) -> Tensor:
        tower = NamedColumns(self.blend_names, candidates.signals)[TOWER_SCORE]
        return torch.stack([candidates.score, tower], dim=2).masked_fill_(candidates.item[:, :, None] < 0, FAR_BEHIND)


class ClickInputs:
    def __init__(self, view: ItemView, names: SignalNames) -> None:
        self.view = view
        self.pair = SignalReader("pair", names.pair, view.statistics, view.schema)
        self.user = SignalReader("user", names.user, view.statistics, view.schema)

    def __call__(self, queries: Queries, clock: Clock, candidates: Tensor, now: Tensor | int) -> RankerInputs:
        """`candidates` [B, C] are distinct within a row. `now` is the time of all, or of each."""
        batch = self.view.batch(queries, clock, self.view.item_vectors.new_zeros(len(queries), 0))
        pair, user = self.pair(batch, CandidateItems(candidates, len(batch.item_vectors), now)), self.user(batch)
        shown = batch.once(RecentShowings.of).log
        clicked = shown.keep(shown.grade > 0)
        return RankerInputs(
            features=queries.features,
            vectors=batch.user_vectors,
            history=clicked.latest(clicked.item, batch.ranker_history, -1),
            user_signals=user.tensor,
            candidates=candidates,
            base_scores=pair[ITEM_LOGIT] + user[USER_LOGIT][:, None],
            pair_signals=_cleared(pair.tensor, candidates < 0),
            user=torch.full_like(queries.history.lengths, -1) if queries.user is None else queries.user,
        )


def _cleared(signals: Tensor, empty: Tensor) -> Tensor:
    """Slots are seldom empty, and a CPU can tell so at no cost."""
    return signals.masked_fill_(empty[:, :, None], 0) if empty.is_cuda or empty.any() else signals
