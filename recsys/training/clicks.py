"""Training a ranker on the rows that were shown, to predict whether each was clicked."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.data.splits import Window
from recsys.device import at_once
from recsys.evaluation.clicks import judge_clicks
from recsys.model.record import ClickResult
from recsys.progress import Progress
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.training.budget import Deadline
from recsys.training.calibration import correction_weight
from recsys.training.click_examples import QUERIES_AT_ONCE, ClickBacktest, ClickExamples
from recsys.training.examples import ExampleSet
from recsys.training.objectives import CLICKS
from recsys.training.ranker import FIT_SHARE, RankerTrainer


@dataclass(frozen=True)
class ClickOutcome:
    id_row: Tensor
    ranker: Ranker | None = None
    results: tuple[ClickResult, ...] = ()
    before: "ClickOutcome | None" = None  # as it was before it learnt the held-out rows, for the lists' verdict


def train_click_ranker(
    backtest: ClickBacktest, window: Window | None, deadline: Deadline, progress: Progress
) -> ClickOutcome:
    """The rows from `window` on are held out until they have been judged."""
    if not (examples := backtest.examples(window, progress)):
        return ClickOutcome(backtest.id_row)
    config, held_out = backtest.config.ranker, examples.held_out
    trainer = fitted_trainer(backtest, examples, config, deadline.share(FIT_SHARE), progress)
    ranker, requests = deepcopy(trainer.ranker), held_out.examples.requests
    there = requests.candidates >= 0
    base, labels = requests.base_scores[there], held_out.examples.target[there]
    logits = held_out_logits(ranker, held_out, config)[there]
    weight = correction_weight(base, logits, labels)
    user, item = examples.users[:, None].expand_as(there)[there], requests.candidates[there]
    results = judge_clicks(base.lerp(logits, weight).sigmoid(), labels, user, item, examples.rates)

    trainer.finish([*examples.training, held_out], deadline)
    for network in (ranker, trainer.ranker):
        network.xdeepfm.scale_output(weight)
    before = ClickOutcome(held_out.items.id_row.cpu(), ranker)
    return ClickOutcome(backtest.id_row, trainer.ranker.cpu(), results, before)


def fitted_trainer(
    backtest: ClickBacktest, examples: ClickExamples, config: RankerConfig, deadline: Deadline, progress: Progress
) -> RankerTrainer:
    n_ids, config = int(backtest.id_row.max()) + 1, replace(config, field_width=config.click_field_width)
    trainer = RankerTrainer.new(backtest.data.schema, n_ids, examples.training, config, CLICKS, backtest.id_users)
    trainer.fit(examples.training, [examples.held_out], deadline, progress)
    return trainer


def held_out_logits(ranker: Ranker, held_out: ExampleSet, config: RankerConfig) -> Tensor:
    scorer, requests = Scorer(ranker, held_out.items, config), held_out.examples.requests
    rows = torch.arange(len(held_out), device=scorer.device)
    return torch.cat([scorer(requests.take(part)) for part in rows.split(at_once(QUERIES_AT_ONCE, scorer.device))])
