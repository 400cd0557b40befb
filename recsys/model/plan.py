"""The sources and signals that a model was trained with, by name. It asks for these, whatever is added later."""

from dataclasses import dataclass
from typing import Self

from recsys.data.schema import Schema
from recsys.ranking.collector import GAPS
from recsys.retrieval.sources import Source, signal_of
from recsys.signals.group import SignalGroup, SignalNames, Task
from recsys.signals.reader import full_names
from recsys.signals.registry import all_registered, find_registered
from recsys.signals.statistics import ItemTables
from recsys.tensors.named import Names


@dataclass(frozen=True)
class SignalPlan:
    sources: Names  # by rising priority
    lists: SignalNames  # the blend's and the ranker's inputs, in their order
    clicks: SignalNames  # the click ranker's; none without labels
    catches_up: bool = True  # it was trained with live trends and folded-in vectors, and so is served with them
    new_item_lift: float = 0.0  # set by updates: the ranker's scores get this much times `Pipeline.uncertainty`

    @classmethod
    def of_registered(cls, schema: Schema) -> Self:
        sources = [source for source in all_registered(Source) if source.applies(schema)]
        sources.sort(key=lambda source: source.priority)
        own = _names("lists", schema)
        blend = tuple(signal_of(source.name) for source in sources if source.is_signal) + own.blend
        return cls(
            sources=tuple(source.name for source in sources),
            lists=SignalNames(blend, blend + GAPS + own.pair, own.user),
            clicks=_names("clicks", schema) if schema.labelled else SignalNames(),
        )

    def tables(self, *tasks: Task) -> list[type[ItemTables]]:
        """The groups and sources that a snapshot must count for these tasks."""
        given = {*GAPS, *map(signal_of, self.sources)}
        names = {name for task in tasks for name in getattr(self, task).all} - given
        groups = [find_registered(SignalGroup, name) for name in sorted({name.partition(".")[0] for name in names})]
        return [*groups, *(find_registered(Source, name) for name in self.sources if "lists" in tasks)]


def _names(task: Task, schema: Schema) -> SignalNames:
    blend = pair = user = Names()
    for group in all_registered(SignalGroup):
        if task in group.tasks:
            names = group.names(schema)
            blend, pair = blend + full_names(group, names.blend), pair + full_names(group, names.pair)
            user += full_names(group, names.user)
    return SignalNames(blend, pair, user)
