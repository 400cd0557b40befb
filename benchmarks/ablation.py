"""What each part of the ranker is worth, on validation: python benchmarks/ablation.py TASK_FOLDER...

One set of towers serves every variant. Each ranker learns from the earlier windows and is judged on the latest.
A user's NDCG@10 is averaged over the rankers' seeds, and the interval is paired over users.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from common import seconds, show, tables

from recsys.config import Config
from recsys.data.prepare import read_dataset
from recsys.device import pick_device
from recsys.evaluation.compare import holdout_lists, paired_interval, tower_lists
from recsys.progress import SILENT
from recsys.ranking.scorer import Scorer
from recsys.training.backtest import Backtest
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.examples import collect_examples
from recsys.training.objectives import LISTS
from recsys.training.ranker import RankerTrainer

SEEDS = (0, 1)
VARIANTS = {
    "full": {},
    "no signals": {},
    "no linear part": {"linear": False},
    "no CIN": {"cin": ()},
    "no DNN": {"dnn": ()},
    "no CAN": {"can_orders": 0},
    "CAN with nothing independent": {"can_independence": ()},
    "CAN with biases and three independent orders": {
        "can_orders": 3,
        "can_biases": True,
        "can_independence": ("parameters", "combinations", "orders"),
    },
    "Cartesian features for CAN": {"can_orders": 0, "cartesian": True},
    "with DIEN": {"dien": 16},
}


def run_backtest(task, config):
    torch.manual_seed(0)
    backtest = Backtest(read_dataset(*tables(task), config.data, 0), config, pick_device())
    backtest.run(Deadline(), SILENT)
    return backtest


def towers_alone(fold):
    pipeline, retriever, holdout = fold.pipeline, fold.pipeline.retriever, fold.holdout
    return holdout.truth.ndcg(
        tower_lists(retriever.tower, retriever.index.vectors, holdout, pipeline.clock, pipeline.schema.repeats, 10)
    )


def ablate(task):
    config = Config()
    backtest = run_backtest(task, config)
    latest = backtest.folds[-1]
    fit_blend(backtest.blend, backtest.training_folds)
    example_sets, held_out = collect_examples(backtest.training_folds, SILENT), collect_examples([latest], SILENT)
    holdout, n_ids, times = latest.holdout, int(backtest.ranker_row.max()) + 1, {}

    def ndcg_of(name, seed):
        torch.manual_seed(seed)
        settings = replace(config.ranker, **VARIANTS[name])
        trainer = RankerTrainer.new(backtest.data.schema, n_ids, example_sets, settings, LISTS)
        if name == "no signals":
            for ranker in (trainer.optimiser.network, trainer.ranker):
                ranker.user_scaling.scale.zero_()
                ranker.pair_scaling.scale.zero_()
        trainer.fit(example_sets, held_out, Deadline(), SILENT)
        scorer, requests = (
            Scorer(trainer.ranker, latest.pipeline.items, settings),
            held_out[0].take(torch.arange(128)).examples.requests,
        )
        times[name] = seconds(lambda: scorer(requests), 9, warm_up=True)
        return holdout.truth.ndcg(holdout_lists(replace(latest.pipeline, scorer=scorer), holdout, 10, rerank=True))

    results = {name: sum(ndcg_of(name, seed) for seed in SEEDS) / len(SEEDS) for name in VARIANTS}
    results["no ranker"] = holdout.truth.ndcg(holdout_lists(latest.pipeline, holdout, 10, rerank=False))
    results["towers alone"] = towers_alone(latest)
    classic = replace(config, tower=replace(config.tower, loss="binary"))
    results["towers alone, by the binary loss"] = towers_alone(run_backtest(task, classic).folds[-1])
    for name, values in results.items():
        change, low, high = paired_interval(values - results["full"])
        cost = {"ranker_time": times[name] / times["full"]} if name in times else {}
        show(f"{task.name}, {name}", ndcg=values.mean().item(), change=change, low=low, high=high, **cost)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        ablate(Path(folder))
