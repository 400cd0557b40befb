"""Training the towers."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor

from recsys.config import TowerConfig
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.log import Clock
from recsys.evaluation.compare import tower_lists
from recsys.evaluation.holdout import Holdout
from recsys.model.indexing import item_tower
from recsys.model.model import Model
from recsys.nn.layers import inherit
from recsys.nn.optimiser import Optimiser
from recsys.progress import Progress
from recsys.retrieval.towers import Towers
from recsys.training.budget import Deadline
from recsys.training.effort import Effort
from recsys.training.tower_steps import TowerSteps

VALIDATION_DEPTH = 100  # deep lists are steadier than the top ten, and are what the ranker receives
STEPS_PER_CHECK = (40, 200)
ITEMS_PER_STEP, MOST_CHECKS_PER_EPOCH = 1000, 50  # a check embeds every item, and must find something changed
BLIND_EPOCHS = 10  # with nothing to validate on
EPOCHS_TO_RELEARN_IDS = 2.0
WEIGHT_DECAY = {"item": 0.3, "user.fields": 1.0, "": 0.01}
# Context starts this many times larger than a user's features. Else the history drowns it, and the towers may stop
# early, before they have noticed it.
CONTEXT_HEAD_START = 25
AVERAGED_STEPS = 200


class TowerTrainer:
    def __init__(self, data: Dataset, config: TowerConfig, device: torch.device, previous: Model | None = None) -> None:
        """Only the sizes of `data` are read here."""
        self.schema, self.config, self.device = data.schema, config, device
        network = Towers(self.schema, len(data.items), config)
        with torch.no_grad():
            network.user.fields.table.weight[self.schema.users.features.first_tokens[-1] :].mul_(CONTEXT_HEAD_START)
        self.learnt = torch.zeros(len(data.items), dtype=torch.bool)
        self.turn = 0  # the sample of a long log that comes next
        self.trained_lengths, self.fitted_steps = torch.zeros_like(data.log.lengths), 0
        if previous:
            inherit(network.item, item_tower(previous))
            inherit(network.user, previous.networks.user_tower)
            grown = previous.with_tables(data)
            self.trained_lengths, self.fitted_steps = grown.trained_lengths, previous.record.tower_steps
            self.learnt = grown.networks.id_rows.in_tower
        self.optimiser = Optimiser(network.to(device), config.learning_rate, WEIGHT_DECAY, memory=AVERAGED_STEPS)

    @property
    def towers(self) -> Towers:
        return self.optimiser.average

    def fit(
        self,
        data: Dataset,
        clock: Clock,
        holdout: Holdout | None,
        effort: Effort,
        deadline: Deadline,
        progress: Progress,
    ) -> list[float]:
        """Train until the holdout stops improving, and go back to the best point. Returns the learning curve."""
        steps = self._steps(data, clock)
        budget = max(effort.tower_events / steps.n_events, effort.tower_epochs)
        epochs = min(self.config.max_epochs, budget if holdout else BLIND_EPOCHS)
        n_steps = round(epochs * steps.per_epoch)
        per_check = min(max(steps.per_epoch, STEPS_PER_CHECK[0]), STEPS_PER_CHECK[1])
        per_check = max(per_check, len(data.items) // ITEMS_PER_STEP, steps.per_epoch // MOST_CHECKS_PER_EPOCH)
        stepping, best, best_check = steps.take(self.optimiser, n_steps), self.optimiser, 0
        curve: list[float] = []
        with progress.task("Training the towers (may stop early)", n_steps) as advance:
            for check in range(-(-n_steps // per_check)):
                _until(deadline, islice(stepping, per_check))
                advance(per_check)
                if holdout:
                    lists = tower_lists(
                        self.towers.user,
                        self.item_vectors(data.items.features, steps.has_read),
                        holdout,
                        clock,
                        self.schema.repeats,
                        VALIDATION_DEPTH,
                    )
                    curve.append(float(holdout.truth.ndcg(lists).mean()))
                    if curve[-1] >= max(curve):
                        best, best_check = deepcopy(self.optimiser), check
                    elif check - best_check >= effort.tower_patience + best_check // 4:
                        break
                if deadline.passed:
                    break
        self.optimiser, self.fitted_steps = best, best.steps
        self._note(steps)
        return curve

    def refresh(self, data: Dataset, clock: Clock, share: float, deadline: Deadline) -> None:
        """Catch up with a longer log, in that share of the steps that `fit` took."""
        steps, n_steps = self._steps(data, clock), max(round(share * self.fitted_steps), 1)
        # The id vectors have memorised the old events. Shrunk, they learn the longer log as well as new ones would.
        epochs = min(n_steps / steps.per_epoch, EPOCHS_TO_RELEARN_IDS)
        with torch.no_grad():
            self.optimiser.network.item.ids.weight.mul_(0.5 ** (epochs / EPOCHS_TO_RELEARN_IDS))
        _until(deadline, steps.take(self.optimiser, n_steps))
        self._note(steps)

    def _steps(self, data: Dataset, clock: Clock) -> TowerSteps:
        n_fresh, self.trained_lengths = data.log.lengths - self.trained_lengths, data.log.lengths
        return TowerSteps(data, clock, self.config, n_fresh.to(self.device), self.turn)

    def _note(self, steps: TowerSteps) -> None:
        """Of a long log, the towers may have read other samples before."""
        self.turn, self.learnt = steps.turn, steps.has_read | (self.learnt.to(self.device) & (steps.n_turns > 1))

    def item_vectors(self, features: Features, learnt: Tensor) -> Tensor:
        return self.towers.item.embed(features.to(self.device), learnt.to(self.device))


def _until(deadline: Deadline, steps: Iterable[None]) -> None:
    for _ in steps:
        if deadline.passed:
            return
