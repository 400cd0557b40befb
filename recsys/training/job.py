"""A data set to a model: towers, blend, ranker, verdict and index."""

from dataclasses import replace

import torch

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.device import keep_freed_memory
from recsys.evaluation.compare import compare
from recsys.ingest.times import format_time
from recsys.model.indexing import index_items
from recsys.model.model import ItemState, Model, TrainedRows
from recsys.model.record import RERANKED, Evaluation, Result, TrainingRecord
from recsys.progress import Progress
from recsys.ranking.coactions import field_pairs
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.training.backtest import Backtest, Fold
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.clicks import ClickBacktest, ClickOutcome
from recsys.training.objectives import LISTS
from recsys.training.ranker import ExampleSet, RankerTrainer, make_examples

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
        to_learn = replace(data, store=data.store.without_excess())
        backtest = Backtest(to_learn, config, device, deadline.seconds_left, previous)
        backtest.run(deadline.share(0.45 if data.schema.labelled else 0.6), progress)
        clicks = ClickOutcome(None, torch.zeros(len(data.items), dtype=torch.long))
        if data.schema.labelled and data.store.unclicked.log:
            window = backtest.windows[-1] if backtest.windows else None
            clicks = ClickBacktest(to_learn, config, device).run(window, deadline.share(0.4), progress)
        record = TrainingRecord(backtest.clock.now, backtest.towers.fitted_steps, tuple(backtest.tower_curve))
        if previous:
            ranker, record = _continued(backtest, previous, clicks, deadline.share(0.7), progress)
        else:
            ranker, record = _second_stage(backtest, record, clicks, deadline.share(0.7), progress)

    progress.say("Indexing the catalogue")
    trainer = backtest.towers
    backtest.folds, backtest.cold_folds = [], []  # each holds several tables of the catalogue's size
    vectors, towers = trainer.item_vectors().cpu(), trainer.towers.cpu()
    return Model(
        config,
        data,
        record,
        backtest.clock,
        TrainedRows(trainer.learnt.cpu(), backtest.ranker_row.cpu(), clicks.id_row, data.log.lengths),
        ItemState.of(data, backtest.clock, config.seed, device),
        index_items(vectors, data, backtest.clock, towers.user, config),
        towers.item.state_dict(),
        towers.user,
        backtest.blend.cpu().requires_grad_(False),
        ranker.cpu() if ranker else None,
        clicks.ranker,
    )


def _second_stage(
    backtest: Backtest, record: TrainingRecord, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """Learn from the earlier windows, be judged on the latest, and only then learn from that too."""
    if not backtest.folds:
        return None, record
    *earlier, latest = backtest.folds
    fit_blend(backtest.blend, [(fold.pipeline, fold.for_training) for fold in earlier])
    example_sets = collect_examples(earlier + backtest.cold_folds, progress)
    if sum(map(len, example_sets)) < LEAST_RANKER_QUERIES:
        return None, replace(record, verdict=_verdict(backtest, None, clicks))

    n_ids, held_out = int(backtest.ranker_row.max()) + 1, collect_examples([latest], progress)
    trainer = RankerTrainer.new(backtest.data.schema, n_ids, example_sets, backtest.config.ranker, LISTS)
    curve = trainer.fit(example_sets, held_out, deadline.share(0.8), progress)
    verdict = _verdict(backtest, trainer.ranker, clicks)
    record = replace(record, ranker_curve=tuple(curve), fields_helped=trainer.with_fields, verdict=verdict)
    reranked, retrieval = verdict.overall[:2]
    # NDCG is noisy, so a small loss in it counts only if the far steadier held-out loss agrees.
    if retrieval.lead_high < 0 or (retrieval.lead <= 0 and min(curve) > curve[0] - 1e-4):
        alone = _verdict(backtest, None, clicks)
        return None, replace(record, verdict=_with_rejected_ranker(alone, reranked, retrieval))
    trainer.finish(example_sets + held_out, deadline)
    return trainer.ranker, record


def _continued(
    backtest: Backtest, previous: Model, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """The previous ranker goes on learning. With no new events to judge by, it and its verdict stand."""
    assert previous.ranker
    record = replace(previous.record, learnt_until=backtest.clock.now)
    trainer = RankerTrainer.continuing(previous, backtest.data.schema, backtest.log.item.device)
    if not backtest.folds:
        return trainer.ranker, record
    example_sets = collect_examples(backtest.folds[:-1] + backtest.cold_folds, progress)
    trainer.finish(example_sets, deadline.share(0.5))
    verdict = _verdict(backtest, trainer.ranker, clicks)
    trainer.finish(example_sets + collect_examples(backtest.folds[-1:], progress), deadline)
    return trainer.ranker, replace(record, verdict=verdict)


def collect_examples(folds: list[Fold], progress: Progress) -> list[ExampleSet]:
    example_sets = []
    with progress.task("Collecting the ranker's examples", len(folds)) as advance:
        for fold in folds:
            if examples := make_examples(fold.pipeline, fold.for_training):
                example_sets.append(ExampleSet(examples, fold.items))
            advance(1)
    return example_sets


def _verdict(backtest: Backtest, ranker: Ranker | None, clicks: ClickOutcome) -> Evaluation:
    fold = backtest.folds[-1]
    scorer, holdout = Scorer(ranker, fold.items, backtest.config.ranker) if ranker else None, fold.holdout
    pipeline = replace(fold.pipeline, scorer=scorer)
    if clicks.before:
        pipeline = replace(pipeline, clicks=clicks.before[0])
        holdout = replace(holdout, queries=replace(holdout.queries, shown=clicks.before[1].histories(holdout.users)))
    if (clock := fold.window.clock).timed:
        window = f"the events after {format_time(clock.now)}"
    else:
        window = f"each user's last {clock.horizon} events" if clock.horizon > 1 else "each user's last event"
    audience = fold.window.known(backtest.log).users_per_item(len(backtest.data.items))
    return replace(compare(pipeline, holdout, audience, VERDICT_K, window, {}), clicks=clicks.results)


def _with_rejected_ranker(verdict: Evaluation, reranked: Result, retrieval: Result) -> Evaluation:
    """The verdict on retrieval alone, with a row that shows what the ranker would have done."""
    lead, low, high = -retrieval.lead, -retrieval.lead_high, -retrieval.lead_low
    rejected = replace(reranked, recommender=RERANKED, lead=lead, lead_low=low, lead_high=high)
    return replace(verdict, results=(*verdict.overall, rejected, *verdict.results[len(verdict.overall) :]))
