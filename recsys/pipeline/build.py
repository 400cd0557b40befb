"""Putting a pipeline together. Training, the verdict, `evaluate` and every kind of serving do it here."""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

from recsys.config import RankerConfig
from recsys.model.networks import Networks
from recsys.model.snapshot import Snapshot
from recsys.pipeline.stages import ClickScorer, Pipeline
from recsys.ranking.clicks import ClickSignals
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.retriever import Retriever
from recsys.signals.attributes import Attributes

Network = TypeVar("Network", bound=nn.Module)


def build_pipeline(snapshot: Snapshot, networks: Networks, config: RankerConfig, device: torch.device) -> Pipeline:
    """It keeps no events, so a backtest can hold one for each cut-off."""
    statistics, attributes = snapshot.statistics.to(device), Attributes.of(snapshot.data, device)
    index, id_rows = networks.index.to(device), networks.id_rows.to(device)
    tower, blend = _placed(networks.user_tower, device), _placed(networks.blend, device)
    retriever = Retriever(tower, index, statistics.audience, blend, snapshot.clock, snapshot.data.schema.repeats)
    signals = Signals(retriever, statistics.factors, attributes, config.history)
    items = ItemInputs(id_rows.ranker, attributes.features, index.vectors)
    scorer = Scorer(_placed(networks.ranker, device), items, config) if networks.ranker else None
    clicks = None
    if statistics.click_rates:
        clicks = build_click_scorer(snapshot, networks.click_ranker, id_rows.click_ranker, config, device)
    return Pipeline(retriever, signals, items, config.candidates, scorer, clicks)


def build_click_scorer(
    snapshot: Snapshot, ranker: Ranker | None, id_row: Tensor, config: RankerConfig, device: torch.device
) -> ClickScorer:
    """The part of a pipeline that predicts clicks, which needs no towers."""
    assert snapshot.statistics.click_rates
    attributes = Attributes.of(snapshot.data, device)
    signals = ClickSignals(snapshot.statistics.click_rates.to(device), attributes, config.history)
    items = ItemInputs(id_row.to(device), attributes.features, attributes.features.weights[:, :0])
    return ClickScorer(signals, items, Scorer(_placed(ranker, device), items, config) if ranker else None)


def _placed(network: Network, device: torch.device) -> Network:
    """Moving a module changes it in place, and a model's own must stay on the CPU."""
    return network if next(network.parameters()).device.type == device.type else deepcopy(network).to(device)
