"""The CAN paper's experiment: python benchmarks/coaction.py TASK_FOLDER

Each user's next item is told from one other, drawn by popularity, by DIEN alone and with either way of crossing the
history with the candidate. There are no signals, towers or CIN. A user's last event before the test chooses when
to stop, and the embeddings' weight decay.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import torch
from common import show, tables

from recsys.config import DataConfig, RankerConfig
from recsys.data.prepare import read_dataset
from recsys.evaluation.clicks import auc
from recsys.progress import SILENT
from recsys.ranking.inputs import ItemInputs, RankerInputs, RankerShape
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import true_at
from recsys.training.budget import Deadline
from recsys.training.examples import Examples, ExampleSet
from recsys.training.objectives import CLICKS
from recsys.training.ranker import RankerTrainer

SEEDS, DECAYS = (0, 1, 2), (0.1, 0.5, 2.0)
DIEN = RankerConfig(
    field_width=16, cin=(), linear=False, dnn=(200, 80), can=(16, 8, 4), can_orders=0, dien=32, history=8
)
VARIANTS = {"DIEN": DIEN, "DIEN + Cartesian": replace(DIEN, cartesian=True), "DIEN + CAN": replace(DIEN, can_orders=3)}
OBJECTIVE = replace(CLICKS, steps_per_check=200, signal_checks=0, field_checks=9, patience=1)


def examples(data, user, place, item):
    """For each user as of a place in their history: the item that came next, and another."""
    log = data.log
    history = log.histories(user, (place - DIEN.history).clamp(min=0), place)
    other = log.item[torch.randint(len(log), item.shape)]
    candidates, nothing = torch.stack([item, other.masked_fill(other == item, -1)], dim=1), torch.zeros(len(user), 0)
    requests = RankerInputs(
        data.users.features.take(user),
        nothing,
        history.latest(history.item, DIEN.history, -1),
        nothing,
        candidates,
        torch.zeros(len(user), 2),
        torch.zeros(len(user), 2, 0),
    )
    return Examples(requests, torch.tensor([1.0, 0.0]).expand(len(user), 2), nothing)


def combinations(requests):
    return pair_key(requests.history[:, None, :], requests.candidates[:, :, None])  # negative for padding


def main(task):
    torch.manual_seed(0)
    data, truth = read_dataset(*tables(task), DataConfig(), 0), pd.read_parquet(task / "truth.parquet").astype(str)
    log, n_items = data.log, len(data.items)
    items = ItemInputs(
        torch.arange(1, n_items + 1), data.items.features, torch.zeros(n_items, 0), torch.zeros(n_items).bool()
    )
    train, check = (
        ExampleSet(examples(data, log.user[events], events - log.offsets[log.user[events]], log.item[events]), items)
        for events in (true_at(~log.starts_history & (log.steps_back > 0)), true_at(log.steps_back == 0))
    )
    user, item = data.users.ids.rows(pa.array(truth.user_id)), data.items.ids.rows(pa.array(truth.item_id))
    test = examples(data, user, log.lengths[user], item)
    keys, there = combinations(test.requests), test.requests.candidates >= 0
    unseen = there & ~(torch.isin(keys, combinations(train.examples.requests)) & (keys >= 0)).any(dim=2)
    show("test rows", all=int(there.sum()), unseen=int(unseen.sum()))

    def run(config, decay, seed):
        """The validation loss, and the test's two AUCs."""
        torch.manual_seed(seed)
        shape = RankerShape(n_items + 1, 0, 0, 0)
        ranker = Ranker(data.schema.item_features, data.schema.query_features, shape, config)
        objective = replace(OBJECTIVE, decay=OBJECTIVE.decay | dict.fromkeys(("tables", "can", "cartesian"), decay))
        trainer = RankerTrainer(ranker, config, objective, with_fields=True)
        loss = min(trainer.fit([train], [check], Deadline(), SILENT))
        scorer = Scorer(trainer.ranker, items, config)
        scores = torch.cat([scorer(test.requests.take(rows)) for rows in torch.arange(len(user)).split(1024)])
        return loss, [auc(scores[rows], test.target[rows].double(), keys[rows][:, 0] * 0) for rows in (there, unseen)]

    for name, config in VARIANTS.items():
        tried = {decay: run(config, decay, SEEDS[0]) for decay in DECAYS}
        decay = min(tried, key=lambda decay: tried[decay][0])
        runs = [tried[decay][1], *(run(config, decay, seed)[1] for seed in SEEDS[1:])]
        mean, spread = torch.tensor(runs).mean(dim=0).tolist(), torch.tensor(runs).std(dim=0).tolist()
        show(name, decay=decay, auc=mean[0], sd=spread[0], unseen_auc=mean[1], unseen_sd=spread[1])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
