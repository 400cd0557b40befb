"""How much work training spends. Unlike a time limit, it does not depend on the machine."""

from dataclasses import dataclass

from recsys.config import EffortName


@dataclass(frozen=True, kw_only=True)
class Effort:
    tower_events: int  # the towers' first training stops after this many,
    tower_epochs: float  # or after this many epochs if that is more
    tower_patience: int  # checks, and more as training goes on
    queries: int  # the most per window
    is_hurried: bool = False  # the log is counted no more often than it must be


EFFORTS: dict[EffortName, Effort] = {
    "quick": Effort(tower_events=300_000, tower_epochs=0.25, tower_patience=2, queries=3000, is_hurried=True),
    "normal": Effort(tower_events=3_000_000, tower_epochs=2, tower_patience=3, queries=25_000),
    "thorough": Effort(tower_events=12_000_000, tower_epochs=8, tower_patience=5, queries=25_000),
}
