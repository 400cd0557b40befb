"""Putting a pipeline together."""

from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from recsys.model.model import Model
from recsys.pipeline.stages import ClickScorer, Pipeline
from recsys.ranking.clicks import ClickSignals
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.ranking.signals import Signals
from recsys.retrieval.retriever import Retriever
from recsys.signals.attributes import Attributes

Network = TypeVar("Network", bound=nn.Module)


def build_pipeline(model: Model, device: torch.device) -> Pipeline:
    def placed(network: Network) -> Network:
        return network if device.type == "cpu" else deepcopy(network).to(device)

    def scorer(ranker: Ranker | None, id_row: Tensor) -> Scorer | None:
        if ranker is None:
            return None
        items = ItemInputs(id_row.to(device), attributes.features, index.vectors[:, : ranker.shape.vector_width])
        return Scorer(placed(ranker), items, settings)

    state, attributes, settings = model.state.to(device), Attributes.of(model.data, device), model.config.ranker
    index = model.index if device.type == "cpu" else replace(model.index, vectors=model.index.vectors.to(device))
    tower, blend = placed(model.user_tower), placed(model.blend)
    retriever = Retriever(tower, index, state.audience, blend, model.clock, model.schema.repeats)
    clicks = None
    if state.click_rates:
        click_signals = ClickSignals(state.click_rates, attributes, settings.history)
        clicks = ClickScorer(click_signals, scorer(model.click_ranker, model.trained.click_row))
    signals = Signals(retriever, state.factors, attributes, settings.history)
    return Pipeline(retriever, signals, settings.candidates, scorer(model.ranker, model.trained.ranker_row), clicks)
