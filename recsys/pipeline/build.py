"""Putting a pipeline together. Training, the verdict, `evaluate` and every kind of serving do it here."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from recsys.config import RankerConfig
from recsys.model.networks import Networks
from recsys.model.plan import SignalPlan
from recsys.model.snapshot import Snapshot
from recsys.pipeline.stages import ClickScorer, Pipeline
from recsys.ranking.collector import ClickInputs, ListInputs
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.retrieval.retriever import Retriever
from recsys.signals.batch import ItemView
from recsys.signals.click_rates import ClickRates
from recsys.signals.content import ContentMatch
from recsys.signals.tower import TowerSignals


def build_pipeline(snapshot: Snapshot, networks: Networks, config: RankerConfig, device: torch.device) -> Pipeline:
    """It keeps no events, so a backtest can hold one for each cut-off."""
    index, id_rows, plan = networks.index.to(device), networks.id_rows, networks.plan
    view = _view(snapshot, index.vectors, id_rows.in_tower.to(device), config)
    items = ItemInputs(id_rows.ranker.to(device), view.item_features, index.vectors, view.known_by_content)
    tower, blend = placed(networks.user_tower, device), placed(networks.blend, device)
    clicks = None
    if ClickRates in view.statistics:
        clicks = build_click_scorer(snapshot, plan, networks.click_ranker, id_rows.click_ranker, config, device)
    return Pipeline(
        clock=snapshot.clock,
        retriever=Retriever(view, tower, index, blend, plan.sources),
        n_candidates=config.candidates,
        inputs=ListInputs(view, plan.lists),
        items=items,
        scorer=Scorer(placed(networks.ranker, device), items, config) if networks.ranker else None,
        clicks=clicks,
        new_item_lift=plan.new_item_lift,
    )


def build_click_scorer(
    snapshot: Snapshot,
    plan: SignalPlan,
    ranker: Ranker | None,
    id_row: Tensor,
    config: RankerConfig,
    device: torch.device,
) -> ClickScorer:
    """The part of a pipeline that predicts clicks, which needs no towers."""
    nothing = torch.zeros(len(id_row), dtype=torch.bool, device=device)
    view = _view(snapshot, torch.empty(len(id_row), 0, device=device), nothing, config)
    items = ItemInputs(id_row.to(device), view.item_features, view.item_vectors, view.known_by_content)
    scorer = Scorer(placed(ranker, device), items, config) if ranker else None
    return ClickScorer(ClickInputs(view, plan.clicks), items, scorer)


def _view(snapshot: Snapshot, vectors: Tensor, learnt: Tensor, config: RankerConfig) -> ItemView:
    statistics, features = snapshot.statistics.to(vectors.device), snapshot.data.items.features.to(vectors.device)
    # The towers and the ranker's fields have seen the items whose launches training stages. They would look far
    # better at new items than they are, so where the content signals can, those alone judge an item without events.
    by_content = (
        ~(learnt | statistics[TowerSignals].has_events)
        if vectors.shape[1] and ContentMatch in statistics
        else learnt & False
    )
    return ItemView(snapshot.data.schema, statistics, features, vectors, learnt, by_content, config.history)


def placed[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """Moving a module changes it in place, and a model's own must stay on the CPU."""
    return network if next(network.parameters()).device.type == device.type else deepcopy(network).to(device)
