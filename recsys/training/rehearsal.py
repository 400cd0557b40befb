"""Living through the log's last windows as production would: catch the towers up, recommend, see what happened."""

import math
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.log import EventLog
from recsys.data.splits import Window, plan_windows
from recsys.data.tensors import lookup, scramble
from recsys.evaluation.compare import Trial
from recsys.index.build import exact_index
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.factors import item_factors
from recsys.ranking.ranker import ItemInputs
from recsys.ranking.signals import Signals
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import Audience, Retriever
from recsys.training.budget import Deadline
from recsys.training.towers import TowerTrainer
from recsys.training.trials import Replay

LEAST_QUERIES, MAX_QUERIES = 1000, 25_000  # per window
QUERIES_PER_SECOND_OF_LIMIT = 80  # so that replaying them leaves most of a time limit for learning
MAX_SEARCHED_PAIRS = 5_000_000_000  # per window, as windows search exactly
TOWER_VALIDATION_SHARE = 8  # the towers are checked often, so on this many times fewer users
LEAST_VALIDATION_USERS = 100  # the noise in fewer would stop the towers long before their best
CATCH_UP_SHARE = 1.0  # of the towers' first training, over all windows
FINAL_SHARE = 0.35
COLD_WINDOWS = 2
HIDDEN_ONE_IN = 5  # items
LEAST_EVENTS_FOR_AN_ID = 20  # in the ranker, whose id tables overfit quickly


@dataclass(frozen=True)
class Scene:
    """The system at one cut-off, which knows nothing of the trial's answers."""

    window: Window
    pipeline: Pipeline
    items: ItemInputs
    trial: Trial


class Rehearsal:
    def __init__(self, data: Dataset, config: Config, device: torch.device, seconds: float = math.inf) -> None:
        self.data, self.config, self.log = data, config, data.log.to(device)
        self.clock, self.windows = plan_windows(self.log, data.schema.timed)
        self.towers = TowerTrainer(data, config.tower, device)
        self.blend = Blend(data.schema.repeats).to(device)
        in_catalogue = data.items.in_catalogue.to(device)
        self.replay = Replay(self.log, self.towers.user_features, in_catalogue, data.schema.repeats, config.seed)
        affordable = max(seconds * QUERIES_PER_SECOND_OF_LIMIT, LEAST_QUERIES)
        self.limit = int(min(MAX_QUERIES, MAX_SEARCHED_PAIRS / len(data.items), affordable))
        self.windows = [window for window in self.windows if self.replay.trial(window, 1)]
        if len(self.windows) < 2:  # one to learn from and one to judge by, or else none
            self.windows = []
        # Counted before the first window: an id's having a row must not hint at the labels.
        earliest = self.windows[0].known(self.log) if self.windows else self.log
        common = torch.bincount(earliest.item, minlength=len(data.items)) >= LEAST_EVENTS_FOR_AN_ID
        self.ranker_row = common.cumsum(0) * common
        self.tower_curve: list[float] = []
        self.scenes: list[Scene] = []  # one per window, oldest first
        self.cold_scenes: list[Scene] = []  # in which only items with hidden events are ranked

    def run(self, deadline: Deadline, progress: Progress) -> None:
        """Leaves the towers trained on the whole log."""
        if not self.windows:
            self.towers.fit(self.log, self.clock, None, deadline, progress)
            return
        first = self.windows[0]
        trial = self.replay.trial(first, self.limit // TOWER_VALIDATION_SHARE + 1)
        judge = trial if len(trial) >= LEAST_VALIDATION_USERS else None
        self.tower_curve = self.towers.fit(first.known(self.log), first.clock, judge, deadline.share(0.5), progress)
        with progress.task("Replaying the latest windows", len(self.windows) + 1) as advance:
            for to_come, window in zip(range(len(self.windows) - 1, -1, -1), self.windows, strict=True):
                known = window.known(self.log)
                if window is not first:
                    share = CATCH_UP_SHARE / (len(self.windows) - 1)
                    self.towers.refresh(known, window.clock, share, deadline.share(1 / (to_come + 3)))
                trial = (self.replay.lesson if to_come else self.replay.trial)(window, self.limit)
                self.scenes.append(self._scene(window, known, trial))
                if 0 < to_come <= COLD_WINDOWS and len(self.data.schema.item_features):
                    self.cold_scenes += self._cold_scenes(window, known, to_come)
                advance(1)
            self.towers.refresh(self.log, self.clock, FINAL_SHARE, deadline)

    def _cold_scenes(self, window: Window, known: EventLog, salt: int) -> list[Scene]:
        rows = torch.arange(len(self.data.items), device=known.item.device)
        hidden = self.replay.in_catalogue & (scramble(rows, self.config.seed + salt) % HIDDEN_ONE_IN == 0)
        trial = self.replay.lesson(window, self.limit // 4 + 1, hidden)
        known = known.keep(~lookup(hidden, known.item))
        return [self._scene(window, known, trial, hidden)] if trial and known else []

    def _scene(self, window: Window, known: EventLog, trial: Trial, hidden: Tensor | None = None) -> Scene:
        schema, features, settings = self.data.schema, self.towers.item_features, self.config.ranker
        vectors, tower = self.towers.item_vectors(hidden), deepcopy(self.towers.towers.user)
        audience = Audience.of(known, window.clock, len(vectors), schema.repeats)
        retriever = Retriever(tower, exact_index(vectors), audience, self.blend, window.clock, schema.repeats)
        factors = item_factors(known, len(vectors), self.config.seed)
        signals = Signals(retriever, factors, schema.item_features, features, settings.can_history)
        rows = self.ranker_row if hidden is None else self.ranker_row * ~hidden
        return Scene(
            window, Pipeline(retriever, signals, settings.candidates), ItemInputs(rows, features, vectors), trial
        )
