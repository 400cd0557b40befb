"""What the towers learn by."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from recsys.config import TowerConfig
from recsys.data.features import Features
from recsys.data.schema import Schema
from recsys.retrieval.softmax import NegativeSampler, binary_loss, log_partition
from recsys.retrieval.towers import START, Towers
from recsys.tensors.keys import distinct
from recsys.tensors.ragged import lookup
from recsys.training.sequences import SequenceBatch, Sequences

PROFILE_DROPOUT = 0.3


@dataclass(frozen=True)
class TowerLoss:
    """Its tensors are on the towers' device."""

    schema: Schema
    config: TowerConfig
    dtype: torch.dtype
    sequences: Sequences
    sampler: NegativeSampler
    item_features: Features
    user_features: Features

    def __call__(self, network: Towers, events: Tensor) -> Tensor:
        # P = B * L steps, T targets
        batch, (negatives, correction) = self.sequences.batch(events), self.sampler.draw()
        read = batch.steps.item.clamp(min=0)
        wanted = [read.flatten(), batch.targets.flatten(), negatives]
        items, place = distinct(torch.cat(wanted))
        vectors = network.item(items + 1, self.item_features.take(items))
        inputs, targets, columns = lookup(vectors, place).split([len(part) for part in wanted])

        profile = self._profile(network, batch)
        visible = (batch.user[:, :, None] == batch.user[:, None, :]).tril()
        with torch.autocast(read.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = network.user(inputs.view(*read.shape, -1), batch.steps, profile, visible)
        states = states.flatten(0, 1).float()  # [P, D]

        logits = (targets.view(len(states), -1, states.shape[1]) * states[:, None]).sum(dim=2)  # [P, T]
        weights = batch.weights.flatten(0, 1) / math.prod(self.sequences.shape)
        if self.config.loss == "binary":
            drawn = lookup(columns, torch.randint(len(columns), logits.shape, device=logits.device))
            return (binary_loss(logits, (drawn * states[:, None]).sum(dim=2)) * weights).sum()

        spare = len(correction) - 1
        masked = self.sampler.columns(batch.targets, negatives, spare)
        if not self.schema.repeats:  # serving never shows a seen item, so the tower need not learn to avoid them
            seen = self.sampler.columns(read, negatives, spare).masked_fill(batch.steps.item == START, spare)
            masked = torch.cat([masked, torch.where(visible, seen[:, None, :], spare)], dim=2)
        columns = functional.pad(columns, (0, 0, 0, len(correction) - len(columns)))
        rivals = log_partition(
            states.to(self.dtype), columns.to(self.dtype), correction.to(self.dtype), masked.flatten(0, 1)
        )
        return (functional.softplus(rivals[:, None] - logits) * weights).sum()

    def _profile(self, network: Towers, batch: SequenceBatch) -> Tensor:
        """[B, L, D]. A user's features are sometimes dropped, so that the history alone serves too."""
        embed = network.user.fields
        users, place = distinct(batch.user)
        features, kept = (
            self.user_features.take(users),
            torch.rand(len(users), 1, device=users.device) > PROFILE_DROPOUT,
        )
        if batch.context is None:
            return lookup(embed(features).sum(dim=1) * kept, place)
        features = Features(features.tokens, features.weights * kept).take(place.flatten())
        by_step: Tensor = embed(self.schema.query(features, batch.context)).sum(dim=1)
        return by_step.view(*place.shape, -1)
