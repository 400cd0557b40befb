"""Training the towers."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from recsys.config import TowerConfig
from recsys.data.dataset import Dataset
from recsys.data.log import Clock, EventLog
from recsys.data.tensors import lookup
from recsys.device import training_dtype
from recsys.evaluation.metrics import ndcg
from recsys.index.exact import exact_search
from recsys.index.scope import Scope
from recsys.nn.gather import gather_dot
from recsys.nn.optimiser import Optimiser
from recsys.progress import Progress
from recsys.retrieval.softmax import NegativeSampler, log_partition
from recsys.retrieval.towers import START, Towers, X
from recsys.training.budget import Deadline
from recsys.training.sequences import SequenceBatch, Sequences
from recsys.evaluation.compare import Trial

VALIDATION_DEPTH = 100  # deep lists are steadier than the top ten, and are what the ranker receives
STEPS_PER_CHECK = (40, 200)
PATIENCE = 3  # checks
EVENT_BUDGET = X("EB", 4_000_000)  # a larger log stops after this many events, or else two epochs


class TowerTrainer:
    def __init__(self, data: Dataset, config: TowerConfig, device: torch.device) -> None:
        schema = data.schema
        self.config, self.repeats = config, schema.repeats
        self.item_features, self.user_features = (
            data.items.features.to(device),
            data.users.features.to(device),
        )
        network = Towers(schema.item_features, schema.user_features, len(data.items), config).to(device)
        decay = {"item": X("WDI", 0.1), "user.fields": X("WDU", 1.0), "": X("WD", 0.01)}
        self.optimiser = Optimiser(network, config.learning_rate, decay, X("MEM", 200))
        self.dtype = training_dtype(device)
        self.rows = min(
            max(len(data.log) // (40 * config.history), 2), X("ROWS", 32) if len(data.log) < 1e6 else 64
        )
        self.steps_taken = 0

    @property
    def towers(self) -> Towers:
        return self.optimiser.average

    @property
    def network(self) -> Towers:
        return self.optimiser.network

    def fit(
        self, log: EventLog, clock: Clock, trial: Trial | None, deadline: Deadline, progress: Progress
    ) -> list[float]:
        """Train until the trial stops improving, and go back to the best point. Returns the learning curve."""
        batches = self._batches(log, clock)
        per_epoch = self.sequences.n_batches(self.rows)
        epochs = min(
            self.config.max_epochs, max(EVENT_BUDGET / len(log), 2), self.config.max_epochs if trial else 10
        )
        steps = min(max(per_epoch, STEPS_PER_CHECK[0]), STEPS_PER_CHECK[1], round(epochs * per_epoch))
        n_checks = round(epochs * per_epoch / steps)
        curve: list[float] = []
        best, best_at = self.optimiser, 0
        with progress.task("Training the towers (may stop early)", n_checks) as advance:
            for check in range(n_checks):
                self._train(islice(batches, steps), deadline)
                advance(1)
                if trial:
                    curve.append(self.validate(trial, clock))
                    if curve[-1] >= max(curve):
                        best, best_at = deepcopy(self.optimiser), check
                    elif check - best_at >= PATIENCE + best_at // 4:
                        break
                if deadline.passed:
                    break
        self.optimiser = best
        self.steps_taken = best.steps
        return curve

    def refresh(self, log: EventLog, clock: Clock, share: float, deadline: Deadline) -> None:
        """Catch up with a longer log, in that share of the steps that `fit` took."""
        self._train(islice(self._batches(log, clock), max(round(share * self.steps_taken), 1)), deadline)

    def item_vectors(self, hidden: Tensor | None = None) -> Tensor:
        return self.towers.item.embed(
            self.item_features, self.learnt if hidden is None else self.learnt & ~hidden
        )

    @torch.no_grad()
    def validate(self, trial: Trial, clock: Clock, depth: int = VALIDATION_DEPTH) -> float:
        """NDCG of the towers alone."""
        vectors, history = self.item_vectors(), trial.queries.history
        scope, gains = Scope(trial.allowed, vectors), []
        for rows in history.lengths.argsort(stable=True).split(256):
            batch = trial.queries.take(rows)
            users = self.towers.user.embed(batch.history, batch.features, vectors, clock)
            found = exact_search(users, depth, scope, None if self.repeats else batch.history)
            scores = gather_dot(users, vectors, found.clamp(min=0)).masked_fill(found < 0, -torch.inf)
            ranked = found.gather(1, scores.argsort(dim=1, descending=True, stable=True))
            gains.append(ndcg(trial.truth.hits(ranked, rows), trial.truth.counts[rows]))
        return float(torch.cat(gains).mean())

    def _batches(self, log: EventLog, clock: Clock) -> Iterator[SequenceBatch]:
        self.sequences = Sequences(log, clock, self.config.history)
        counts = torch.bincount(log.item, minlength=len(self.item_features.tokens))
        self.learnt = counts > 0
        self.sampler = NegativeSampler(counts, self.config.negatives)
        self.column = torch.full_like(counts, -1)
        return self.sequences.batches(self.rows)

    def _train(self, batches: Iterator[SequenceBatch], deadline: Deadline) -> None:
        for batch in batches:
            self.optimiser.step(self.loss(batch))
            if deadline.passed:
                return

    def loss(self, batch: SequenceBatch) -> Tensor:
        # P = B * L steps, S negatives, T targets
        negatives, correction = self.sampler.draw()
        read = batch.steps.item.clamp(min=0)
        wanted = [read.flatten(), batch.targets.flatten(), negatives]
        items, place = torch.cat(wanted).unique(return_inverse=True)
        vectors = self.network.item(items + 1, self.item_features.take(items))
        inputs, targets, columns = lookup(vectors, place).split([len(part) for part in wanted])

        users, place = batch.user.unique(return_inverse=True)
        fields = self.network.user.fields(self.user_features.take(users)).sum(dim=1)
        profile = lookup(fields * (torch.rand(len(users), 1, device=users.device) > 0.3), place)
        visible = (batch.user[:, :, None] == batch.user[:, None, :]).tril()
        with torch.autocast(
            read.device.type, self.dtype, enabled=self.dtype != torch.float32 and X("AC", 1) > 0
        ):
            states = self.network.user(inputs.view(*read.shape, -1), batch.steps, profile, visible)
        states = states.flatten(0, 1).float()  # [P, D]

        padding = len(correction) - 1
        self.column[negatives] = torch.arange(len(negatives), device=negatives.device)
        masked = lookup(self.column, batch.targets)
        if not self.repeats and X(
            "MASK", 1
        ):  # serving never shows a seen item, so the tower need not learn to avoid it
            seen = lookup(self.column, read).masked_fill(batch.steps.item == START, -1)
            masked = torch.cat([masked, torch.where(visible, seen[:, None, :], -1)], dim=2)
        self.column[negatives] = -1
        masked = masked.masked_fill(masked < 0, padding).flatten(0, 1)
        columns = functional.pad(columns, (0, 0, 0, len(correction) - len(columns)))
        rivals = log_partition(
            states.to(self.dtype), columns.to(self.dtype), correction.to(self.dtype), masked
        )
        logits = (targets.view(len(states), -1, states.shape[1]) * states[:, None]).sum(dim=2)  # [P, T]
        return (functional.softplus(rivals[:, None] - logits) * batch.weights.flatten(0, 1)).sum() / len(
            states
        )
