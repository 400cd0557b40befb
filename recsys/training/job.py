"""A data set to a model: towers, blend, ranker, verdict and index."""

from dataclasses import replace

import torch

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.device import keep_freed_memory
from recsys.evaluation.compare import compare
from recsys.ingest.times import format_time
from recsys.model.indexing import index_items
from recsys.model.model import ItemState, Model, Taught
from recsys.model.record import RERANKED, Evaluation, Result, TrainingRecord
from recsys.progress import Progress
from recsys.ranking.coactions import field_pairs
from recsys.ranking.ranker import Ranker
from recsys.ranking.serving import Scorer
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.clicks import ClickCourse, ClickOutcome
from recsys.training.objectives import LISTS
from recsys.training.ranker import Lesson, RankerTrainer, make_examples
from recsys.training.rehearsal import Rehearsal, Scene

VERDICT_K = 10
LEAST_RANKER_QUERIES = 100


def train_model(
    data: Dataset,
    config: Config,
    device: torch.device,
    deadline: Deadline,
    progress: Progress,
    previous: Model | None = None,
) -> Model:
    """`previous` is a model with a ranker to start from, whose data has grown into `data`."""
    field_pairs(data.schema.item_features, data.schema.query_features, config.ranker)  # refuses now, not later
    keep_freed_memory()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(config.seed)
        to_learn = replace(data, ledgers=data.ledgers.without_excess())
        rehearsal = Rehearsal(to_learn, config, device, deadline.seconds_left, previous)
        rehearsal.run(deadline.share(0.45 if data.schema.labelled else 0.6), progress)
        clicks = ClickOutcome(None, torch.zeros(len(data.items), dtype=torch.long))
        if data.schema.labelled and data.ledgers.passed.log:
            window = rehearsal.windows[-1] if rehearsal.windows else None
            clicks = ClickCourse(to_learn, config, device).run(window, deadline.share(0.4), progress)
        record = TrainingRecord(rehearsal.clock.now, rehearsal.towers.fitted_steps, tuple(rehearsal.tower_curve))
        if previous:
            ranker, record = _continued(rehearsal, previous, clicks, deadline.share(0.7), progress)
        else:
            ranker, record = _second_stage(rehearsal, record, clicks, deadline.share(0.7), progress)

    progress.say("Indexing the catalogue")
    trainer = rehearsal.towers
    rehearsal.scenes, rehearsal.cold_scenes = [], []  # each holds several tables of the catalogue's size
    vectors, towers = trainer.item_vectors().cpu(), trainer.towers.cpu()
    return Model(
        config,
        data,
        record,
        rehearsal.clock,
        Taught(trainer.learnt.cpu(), rehearsal.ranker_row.cpu(), clicks.id_row, data.log.lengths),
        ItemState.of(data, rehearsal.clock, config.seed, device),
        index_items(vectors, data, rehearsal.clock, towers.user, config),
        towers.item.state_dict(),
        towers.user,
        rehearsal.blend.cpu().requires_grad_(False),
        ranker.cpu() if ranker else None,
        clicks.ranker,
    )


def _second_stage(
    rehearsal: Rehearsal, record: TrainingRecord, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """Learn from the earlier windows, be judged on the latest, and only then learn from that too."""
    if not rehearsal.scenes:
        return None, record
    *earlier, latest = rehearsal.scenes
    fit_blend(rehearsal.blend, [(scene.pipeline, scene.lesson) for scene in earlier])
    lessons = make_lessons(earlier + rehearsal.cold_scenes, progress)
    if sum(map(len, lessons)) < LEAST_RANKER_QUERIES:
        return None, replace(record, verdict=_verdict(rehearsal, None, clicks))

    n_ids, held_out = int(rehearsal.ranker_row.max()) + 1, make_lessons([latest], progress)
    trainer = RankerTrainer.new(rehearsal.data.schema, n_ids, lessons, rehearsal.config.ranker, LISTS)
    curve = trainer.fit(lessons, held_out, deadline.share(0.8), progress)
    verdict = _verdict(rehearsal, trainer.ranker, clicks)
    record = replace(record, ranker_curve=tuple(curve), fields_helped=trainer.with_fields, verdict=verdict)
    reranked, retrieval = verdict.overall[:2]
    # NDCG is noisy, so a small loss in it counts only if the far steadier held-out loss agrees.
    if retrieval.lead_high < 0 or (retrieval.lead <= 0 and min(curve) > curve[0] - 1e-4):
        alone = _verdict(rehearsal, None, clicks)
        return None, replace(record, verdict=_with_rejected_ranker(alone, reranked, retrieval))
    trainer.finish(lessons + held_out, deadline)
    return trainer.ranker, record


def _continued(
    rehearsal: Rehearsal, previous: Model, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """The previous ranker goes on learning. With no new events to judge by, it and its verdict stand."""
    assert previous.ranker
    record = replace(previous.record, learnt_until=rehearsal.clock.now)
    trainer = RankerTrainer.continuing(previous, rehearsal.data.schema, rehearsal.log.item.device)
    if not rehearsal.scenes:
        return trainer.ranker, record
    lessons = make_lessons(rehearsal.scenes[:-1] + rehearsal.cold_scenes, progress)
    trainer.finish(lessons, deadline.share(0.5))
    verdict = _verdict(rehearsal, trainer.ranker, clicks)
    trainer.finish(lessons + make_lessons(rehearsal.scenes[-1:], progress), deadline)
    return trainer.ranker, replace(record, verdict=verdict)


def make_lessons(scenes: list[Scene], progress: Progress) -> list[Lesson]:
    lessons = []
    with progress.task("Collecting the ranker's examples", len(scenes)) as advance:
        for scene in scenes:
            if examples := make_examples(scene.pipeline, scene.lesson):
                lessons.append(Lesson(examples, scene.items))
            advance(1)
    return lessons


def _verdict(rehearsal: Rehearsal, ranker: Ranker | None, clicks: ClickOutcome) -> Evaluation:
    scene = rehearsal.scenes[-1]
    scorer, trial = Scorer(ranker, scene.items, rehearsal.config.ranker) if ranker else None, scene.trial
    pipeline = replace(scene.pipeline, scorer=scorer)
    if clicks.before:
        pipeline = replace(pipeline, clicks=clicks.before[0])
        trial = replace(trial, queries=replace(trial.queries, shown=clicks.before[1].histories(trial.users)))
    if (clock := scene.window.clock).timed:
        window = f"the events after {format_time(clock.now)}"
    else:
        window = f"each user's last {clock.horizon} events" if clock.horizon > 1 else "each user's last event"
    audience = scene.window.known(rehearsal.log).audience(len(rehearsal.data.items))
    return replace(compare(pipeline, trial, audience, VERDICT_K, window, {}), clicks=clicks.results)


def _with_rejected_ranker(verdict: Evaluation, reranked: Result, retrieval: Result) -> Evaluation:
    """The verdict on retrieval alone, with a row that shows what the ranker would have done."""
    lead, low, high = -retrieval.lead, -retrieval.lead_high, -retrieval.lead_low
    rejected = replace(reranked, recommender=RERANKED, lead=lead, lead_low=low, lead_high=high)
    return replace(verdict, results=(*verdict.overall, rejected, *verdict.results[len(verdict.overall) :]))
