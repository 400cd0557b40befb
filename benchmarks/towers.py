"""NDCG@10 of a saved model's towers alone on a task's test data: python benchmarks/towers.py TASK_FOLDER MODEL"""

import sys
from pathlib import Path

import pandas as pd
import torch
from common import show

import recsys
from recsys.api import inputs
from recsys.evaluation.compare import tower_lists
from recsys.evaluation.holdout import Holdout


def towers_alone(recommender, task):
    model, truth = recommender.model, task / "truth.parquet"
    people = inputs.people(model, truth)
    holdout = Holdout(recommender.engine.queries(people), None, model.items.in_catalogue)
    items = tower_lists(model.networks.user_tower, model.index.vectors, holdout, model.clock, model.schema.repeats, 10)
    users = people.ids.take(torch.arange(len(items)).repeat_interleave(10).numpy())
    lists = pd.DataFrame({"user_id": users.to_pandas(), "item_id": model.items.ids.ids(items.flatten()).to_pandas()})
    *_, supplied = recommender.evaluate(truth, recommendations=lists).overall
    show(f"{task.name}, towers alone", ndcg=supplied.ndcg)


if __name__ == "__main__":
    towers_alone(recsys.load(sys.argv[2], device="cpu"), Path(sys.argv[1]))
