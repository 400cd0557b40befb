"""A data set to a model: towers, blend, ranker, verdict and index."""

from dataclasses import replace

import torch

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.growth import clock_of
from recsys.device import CPU, keep_freed_memory
from recsys.evaluation.compare import compare, with_side_results
from recsys.ingest.times import format_duration, format_time
from recsys.model.fold_in import folded_in
from recsys.model.indexing import index_items
from recsys.model.model import Model
from recsys.model.networks import IdRows, Networks
from recsys.model.record import RERANKED, Evaluation, Result, TrainingRecord
from recsys.model.snapshot import Snapshot
from recsys.progress import Progress
from recsys.ranking.coactions import field_pairs
from recsys.ranking.ranker import Ranker
from recsys.shelves.copurchases import Copurchases
from recsys.signals.group import TASKS
from recsys.signals.statistics import Statistics
from recsys.tensors.spill import release_memory, spilled
from recsys.training.backtest import Backtest
from recsys.training.blend import fit_blend
from recsys.training.budget import Deadline
from recsys.training.click_examples import ClickBacktest
from recsys.training.clicks import ClickOutcome, train_click_ranker
from recsys.training.examples import collect_examples
from recsys.training.objectives import LISTS
from recsys.training.ranker import FIT_SHARE, RankerTrainer
from recsys.training.shelves import fit_shelves

VERDICT_K = 10
LEAST_RANKER_QUERIES = 100
LEAST_LOSS_GAIN = 1e-4
# Each step's share of the time that is left when it starts.
TOWERS_SHARE, TOWERS_SHARE_WITH_CLICKS, CLICKS_SHARE, RANKER_SHARE, EARLIER_WINDOWS_SHARE = 0.6, 0.45, 0.4, 0.7, 0.5
SHELVES_SHARE = 0.3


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
    release_memory()  # of the tables that were read
    keep_freed_memory()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(config.seed)
        whole, data = data.with_store(data.store), data.with_store(data.store.well_dated(clock_of(data)))
        backtest = Backtest(data, config, device, deadline.seconds_left, previous)
        snapshot = _counted(whole, backtest, progress)  # first, as no time limit can shorten it
        backtest.run(deadline.share(TOWERS_SHARE_WITH_CLICKS if data.schema.labelled else TOWERS_SHARE), progress)
        clicks = ClickOutcome(torch.zeros(len(data.items), dtype=torch.long))
        if data.schema.labelled and data.store.unclicked.log:
            window = backtest.windows[-1].within(backtest.sample.log) if backtest.windows else None
            replay = ClickBacktest(backtest.sample, backtest.clock, backtest.plan, config, device)
            clicks = train_click_ranker(replay, window, deadline.share(CLICKS_SHARE), progress)
        record = TrainingRecord(backtest.clock.now, backtest.towers.fitted_steps, tuple(backtest.tower_curve))
        if previous:
            ranker, record = _continued(backtest, previous, clicks, deadline.share(RANKER_SHARE), progress)
        else:
            ranker, record = _second_stage(backtest, record, clicks, deadline.share(RANKER_SHARE), progress)

        shelves = previous and previous.networks.shelves
        if not shelves:
            progress.say("Learning what goes together")
            shelves = fit_shelves(backtest.latest_cuts(), deadline.share(SHELVES_SHARE))

    progress.say("Indexing the catalogue")
    backtest.forget_folds()
    release_memory()
    learnt = backtest.towers.learnt
    vectors, towers = backtest.towers.item_vectors(data.items.features, learnt).cpu(), backtest.towers.towers.cpu()
    if backtest.is_long:  # a time limit may have kept the towers from some items
        vectors = folded_in(vectors, learnt, whole.log, backtest.clock)
    networks = Networks(
        plan=backtest.plan,
        user_tower=towers.user,
        index=index_items(vectors, snapshot, towers.user, config),
        blend=backtest.blend.cpu().requires_grad_(False),
        id_rows=IdRows(learnt.cpu(), backtest.ranker_row, clicks.id_row),
        ranker=ranker.cpu() if ranker else None,
        click_ranker=clicks.ranker,
        shelves=shelves,
    )
    return Model(config, snapshot, networks, towers.item.state_dict(), record, data.log.lengths)


def _counted(whole: Dataset, backtest: Backtest, progress: Progress) -> Snapshot:
    """What the model will be served with."""
    if backtest.is_long:
        progress.say("Counting the whole log")
    kinds, data = [*backtest.plan.tables(*TASKS), Copurchases], replace(whole, line_history=None)
    snapshot = Snapshot.of(data, backtest.clock, kinds, backtest.config.seed, backtest.device).to(CPU)
    if backtest.is_long:  # nothing reads them until the end
        snapshot = replace(snapshot, statistics=Statistics(spilled([tables]) for tables in snapshot.statistics))
    release_memory()
    return snapshot


def _second_stage(
    backtest: Backtest, record: TrainingRecord, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """Learn from the earlier windows, be judged on the latest, and only then learn from that too."""
    if not backtest.folds:
        return None, record
    fit_blend(backtest.blend, backtest.training_folds)
    example_sets = collect_examples(backtest.training_folds, progress)
    if sum(map(len, example_sets)) < LEAST_RANKER_QUERIES:
        return None, replace(record, verdict=_verdict(backtest, None, clicks))

    n_ids, held_out = int(backtest.ranker_row.max()) + 1, collect_examples(backtest.folds[-1:], progress)
    trainer = RankerTrainer.new(backtest.data.schema, n_ids, example_sets, backtest.config.ranker, LISTS)
    curve = trainer.fit(example_sets, held_out, deadline.share(FIT_SHARE), progress)
    verdict = _verdict(backtest, trainer.ranker, clicks)
    record = replace(record, ranker_curve=tuple(curve), fields_helped=trainer.with_fields, verdict=verdict)
    reranked, retrieval = verdict.overall[:2]
    # NDCG is noisy, so a small loss in it counts only if the far steadier held-out loss agrees.
    if retrieval.lead_high < 0 or (retrieval.lead <= 0 and min(curve) > curve[0] - LEAST_LOSS_GAIN):
        alone = _verdict(backtest, None, clicks)
        return None, replace(record, verdict=_with_rejected_ranker(alone, reranked, retrieval))
    trainer.finish(example_sets + held_out, deadline)
    return trainer.ranker, record


def _continued(
    backtest: Backtest, previous: Model, clicks: ClickOutcome, deadline: Deadline, progress: Progress
) -> tuple[Ranker | None, TrainingRecord]:
    """The previous ranker goes on learning. With no new events to judge by, it and its verdict stand."""
    assert previous.networks.ranker
    record = replace(previous.record, learnt_until=backtest.clock.now)
    trainer = RankerTrainer.continuing(previous, backtest.data.schema, backtest.device)
    if not backtest.folds:
        return trainer.ranker, record
    example_sets = collect_examples(backtest.training_folds, progress)
    trainer.finish(example_sets, deadline.share(EARLIER_WINDOWS_SHARE))
    verdict = _verdict(backtest, trainer.ranker, clicks)
    trainer.finish(example_sets + collect_examples(backtest.folds[-1:], progress), deadline)
    return trainer.ranker, replace(record, verdict=verdict)


def _verdict(backtest: Backtest, ranker: Ranker | None, clicks: ClickOutcome) -> Evaluation:
    assert backtest.validation
    system, before = backtest.validation.system, clicks.before or clicks
    snapshot, networks = system.snapshot, system.networks
    id_rows = replace(networks.id_rows, click_ranker=before.id_row)
    networks = replace(networks, id_rows=id_rows, ranker=ranker, click_ranker=before.ranker)
    if (clock := snapshot.clock).timed:
        what = "the next item within the visits" if system.sampler.within_visits else "the events"
        window = f"{what} after {format_time(clock.now)}"
        if system.is_renewed:
            window += f", with live events and lists that hold for {format_duration(clock.horizon)}"
    else:
        window = f"each user's last {clock.horizon} events" if clock.horizon > 1 else "each user's last event"
    verdict = compare(backtest.validation.checkpoints(networks), VERDICT_K, window, {})
    verdict = with_side_results(verdict, backtest.validation.side_checkpoints(networks))
    return replace(verdict, clicks=clicks.results, goal=snapshot.data.schema.grading.goal_in_words)


def _with_rejected_ranker(verdict: Evaluation, reranked: Result, retrieval: Result) -> Evaluation:
    """The verdict on retrieval alone, with a row that shows what the ranker would have done."""
    lead, low, high = -retrieval.lead, -retrieval.lead_high, -retrieval.lead_low
    rejected = replace(reranked, recommender=RERANKED, lead=lead, lead_low=low, lead_high=high)
    return replace(verdict, results=(*verdict.overall, rejected, *verdict.results[len(verdict.overall) :]))
