"""What each part of the ranker is worth, on validation: python benchmarks/ablation.py TASK_FOLDER...

One set of towers serves every variant. Each ranker learns from the earlier windows and is judged on the latest.
A user's NDCG@10 is averaged over the rankers' seeds, and the interval is paired over users.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from common import show, tables

from recsys.config import Config
from recsys.data.dataset import read_dataset
from recsys.device import pick_device
from recsys.evaluation.compare import paired_interval, tower_lists, trial_lists
from recsys.progress import SILENT
from recsys.ranking.serving import Scorer
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.job import make_lessons, new_trainer
from recsys.training.rehearsal import Rehearsal

SEEDS = (0, 1)
VARIANTS = {"full": {}, "no CIN": {"cin": ()}, "no CAN": {"can_orders": 0}, "no signals": {}}


def ablate(task):
    config = Config()
    torch.manual_seed(0)
    rehearsal = Rehearsal(read_dataset(*tables(task), config.data, 0), config, pick_device())
    rehearsal.run(Deadline(), SILENT)
    *earlier, latest = rehearsal.scenes
    fit_blend(rehearsal.blend, [(scene.pipeline, scene.trial) for scene in earlier])
    lessons, trial, retriever = (
        make_lessons(earlier + rehearsal.cold_scenes, SILENT),
        latest.trial,
        latest.pipeline.retriever,
    )

    held_out = make_lessons([latest], SILENT)

    def ndcg_of(name, seed):
        torch.manual_seed(seed)
        trainer = new_trainer(rehearsal, lessons, replace(config.ranker, **VARIANTS[name]))
        if name == "no signals":
            for ranker in (trainer.optimiser.network, trainer.ranker):
                ranker.user_scaling.scale.zero_()
                ranker.pair_scaling.scale.zero_()
        trainer.fit(lessons, held_out, Deadline(), SILENT)
        pipeline = replace(latest.pipeline, scorer=Scorer(trainer.ranker, latest.items))
        return trial.truth.ndcg(trial_lists(pipeline, trial, 10, rerank=True))

    results = {name: sum(ndcg_of(name, seed) for seed in SEEDS) / len(SEEDS) for name in VARIANTS}
    results["no ranker"] = trial.truth.ndcg(trial_lists(latest.pipeline, trial, 10, rerank=False))
    alone = tower_lists(retriever.tower, retriever.index.vectors, trial, retriever.clock, retriever.repeats, 10)
    results["towers alone"] = trial.truth.ndcg(alone)
    for name, values in results.items():
        lost, low, high = paired_interval(results["full"] - values)
        show(f"{task.name}, {name}", ndcg=values.mean().item(), lost=lost, low=low, high=high)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        ablate(Path(folder))
