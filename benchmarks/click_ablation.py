"""What each part of the click ranker is worth: python benchmarks/click_ablation.py TASK_FOLDER [CONTEXT_COLUMNS]

Every variant learns from the same examples, and is judged on the last tenth of the rows. The interval is that of the
change in log loss per row, paired over users.
"""

import sys
from copy import copy
from dataclasses import replace
from pathlib import Path

import torch
from common import show, tables

from recsys.config import read_config
from recsys.data.growth import clock_of
from recsys.data.prepare import read_dataset
from recsys.device import pick_device
from recsys.evaluation.clicks import auc
from recsys.evaluation.compare import paired_interval
from recsys.model.plan import SignalPlan
from recsys.progress import SILENT
from recsys.tensors.ragged import sum_by
from recsys.training.budget import Deadline
from recsys.training.click_examples import ClickBacktest
from recsys.training.clicks import fitted_trainer, held_out_logits
from recsys.training.objectives import click_loss

VARIANTS = {
    "full": {},
    "no CIN": {"cin": ()},
    "no CAN": {"can_orders": 0},
    "no user id": {},
    "fields of 8": {"click_field_width": 8},
}


def ablate(task, context=""):
    config = read_config({"data": {"columns": {"context": context}}})
    data = read_dataset(*tables(task), config.data, config.seed)
    torch.manual_seed(0)
    backtest = ClickBacktest(data, clock_of(data), SignalPlan.of_registered(data.schema), config, pick_device())
    examples, anonymous = backtest.examples(None, SILENT), copy(backtest)
    anonymous.id_users = backtest.id_users[:0]
    labels, empty = examples.held_out.examples.target, examples.held_out.examples.requests.candidates < 0
    users, user = examples.users.unique(return_inverse=True)
    losses = {}
    for name, changes in VARIANTS.items():
        torch.manual_seed(0)
        settings = replace(config.ranker, **changes)
        trainer = fitted_trainer(
            anonymous if name == "no user id" else backtest, examples, settings, Deadline(), SILENT
        )
        logits = held_out_logits(trainer.ranker, examples.held_out, settings).masked_fill(empty, 0)
        losses[name] = sum_by(user, click_loss(logits, labels, empty), len(users)) * len(users) / (~empty).sum()
        change, low, high = paired_interval(losses[name] - losses["full"])
        area = auc(logits[~empty].double(), labels[~empty].double(), torch.zeros_like(labels[~empty]).long())
        show(f"{task.name}, {name}", auc=area, log_loss=losses[name].mean().item(), change=change, low=low, high=high)


if __name__ == "__main__":
    ablate(Path(sys.argv[1]), *sys.argv[2:])
