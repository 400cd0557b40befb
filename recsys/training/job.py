"""A data set to a model: towers, blend, ranker, verdict and index."""

from dataclasses import replace

import torch

from recsys.config import Config, RankerConfig
from recsys.data.dataset import Dataset
from recsys.data.values import format_time
from recsys.device import CPU, keep_freed_memory
from recsys.evaluation.compare import compare
from recsys.pipeline.model import ItemState, Model
from recsys.pipeline.record import RERANKED, Evaluation, Result, TrainingRecord
from recsys.progress import Progress
from recsys.ranking.ranker import Ranker, RankerShape
from recsys.ranking.serving import Scorer
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.ranker import Lesson, RankerTrainer, make_examples
from recsys.training.rehearsal import Rehearsal, Scene
from recsys.updating.catalogue import index_items

VERDICT_K = 10
LEAST_RANKER_QUERIES = 100


def train_model(data: Dataset, config: Config, device: torch.device, deadline: Deadline, progress: Progress) -> Model:
    keep_freed_memory()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(config.seed)
        rehearsal = Rehearsal(data, config, device, deadline.seconds_left)
        rehearsal.run(deadline.share(0.6), progress)
        ranker, record = _second_stage(rehearsal, deadline.share(0.7), progress)

    progress.say("Indexing the catalogue")
    trainer, repeats = rehearsal.towers, data.schema.repeats
    rehearsal.scenes, rehearsal.cold_scenes = [], []  # each holds several tables of the catalogue's size
    state = ItemState.of(trainer.learnt, rehearsal.ranker_row, rehearsal.log, rehearsal.clock, repeats, config.seed)
    vectors, towers = trainer.item_vectors().cpu(), trainer.towers.cpu()
    return Model(
        config,
        data,
        record,
        rehearsal.clock,
        state.to(CPU),
        index_items(vectors, data, rehearsal.clock, towers.user, config),
        towers.item.state_dict(),
        towers.user,
        rehearsal.blend.cpu().requires_grad_(False),
        ranker.cpu() if ranker else None,
    )


def _second_stage(rehearsal: Rehearsal, deadline: Deadline, progress: Progress) -> tuple[Ranker | None, TrainingRecord]:
    """Learn from the earlier windows, be judged on the latest, and only then learn from that too."""
    record = TrainingRecord(tuple(rehearsal.tower_curve), (), False, None)
    if not rehearsal.scenes:
        return None, record
    *earlier, latest = rehearsal.scenes
    fit_blend(rehearsal.blend, [(scene.pipeline, scene.trial) for scene in earlier])
    lessons = make_lessons(earlier + rehearsal.cold_scenes, progress)
    if sum(map(len, lessons)) < LEAST_RANKER_QUERIES:
        return None, replace(record, verdict=_verdict(rehearsal, None))

    trainer, held_out = new_trainer(rehearsal, lessons, rehearsal.config.ranker), make_lessons([latest], progress)
    curve = trainer.fit(lessons, held_out, deadline.share(0.8), progress)
    verdict = _verdict(rehearsal, trainer.ranker)
    record = replace(record, ranker_curve=tuple(curve), fields_helped=trainer.with_fields, verdict=verdict)
    reranked, retrieval = verdict.overall[:2]
    # NDCG is noisy, so a small loss in it counts only if the far steadier held-out loss agrees.
    if retrieval.lead_high < 0 or (retrieval.lead <= 0 and min(curve) > curve[0] - 1e-4):
        return None, replace(record, verdict=_with_rejected_ranker(_verdict(rehearsal, None), reranked, retrieval))
    trainer.finish(lessons + held_out, deadline)
    return trainer.ranker, record


def make_lessons(scenes: list[Scene], progress: Progress) -> list[Lesson]:
    lessons = []
    with progress.task("Collecting the ranker's examples", len(scenes)) as advance:
        for scene in scenes:
            if examples := make_examples(scene.pipeline, scene.trial):
                lessons.append(Lesson(examples, scene.items))
            advance(1)
    return lessons


def new_trainer(rehearsal: Rehearsal, lessons: list[Lesson], config: RankerConfig) -> RankerTrainer:
    schema, requests = rehearsal.data.schema, lessons[0].examples.requests
    n_ids = int(rehearsal.ranker_row.max()) + 1
    shape = RankerShape(
        n_ids, requests.vectors.shape[1], requests.user_signals.shape[1], requests.pair_signals.shape[2]
    )
    ranker = Ranker(schema.item_features, schema.user_features, shape, config).to(requests.vectors.device)
    return RankerTrainer(ranker, lessons, config)


def _verdict(rehearsal: Rehearsal, ranker: Ranker | None) -> Evaluation:
    scene = rehearsal.scenes[-1]
    pipeline = replace(scene.pipeline, scorer=Scorer(ranker, scene.items) if ranker else None)
    if (clock := scene.window.clock).timed:
        window = f"the events after {format_time(clock.now)}"
    else:
        window = f"each user's last {clock.horizon} events" if clock.horizon > 1 else "each user's last event"
    audience = scene.window.known(rehearsal.log).audience(len(rehearsal.data.items))
    return compare(pipeline, scene.trial, audience, VERDICT_K, window, {})


def _with_rejected_ranker(verdict: Evaluation, reranked: Result, retrieval: Result) -> Evaluation:
    """The verdict on retrieval alone, with a row that shows what the ranker would have done."""
    lead, low, high = -retrieval.lead, -retrieval.lead_high, -retrieval.lead_low
    rejected = replace(reranked, recommender=RERANKED, lead=lead, lead_low=low, lead_high=high)
    return replace(verdict, results=(*verdict.overall, rejected, *verdict.results[len(verdict.overall) :]))
