"""What an operator decided for a folder. It is read from the manifest alone, so a damaged model does not lose it."""

from dataclasses import dataclass, field
from typing import Self

from recsys.bundle.folder import ModelFolder, reading
from recsys.config import Config, Rules
from recsys.errors import InputError, note
from recsys.parsing import parse


@dataclass(frozen=True)
class Decisions:
    rules: Rules = field(default_factory=Rules)
    removed: tuple[str, ...] = ()  # items

    def with_changes(self, before: Self, after: Self) -> Self:
        """With what somebody changed while these may have moved on."""
        added, restored = set(after.removed) - set(before.removed), set(before.removed) - set(after.removed)
        rules = self.rules if after.rules == before.rules else after.rules
        return type(self)(rules, tuple(sorted(set(self.removed) - restored | added)))

    def changes_to(self, after: Self) -> list[str]:
        """In words."""
        counts = {"no longer": set(self.removed) - set(after.removed), "now": set(after.removed) - set(self.removed)}
        changes = [f"{len(ids):,} items are {when} removed" for when, ids in counts.items() if ids]
        return ["the standing rules are other ones"] * (self.rules != after.rules) + changes


def stored_choices(folder: ModelFolder) -> tuple[Config, Decisions]:
    """The current version's settings, with the ways of reading files that updates added, and its decisions."""
    for generation in folder.generations():
        try:
            facts = folder.manifest(generation)[0]["facts"]
            with reading(folder.manifest_path(generation)):
                config = parse(Config, facts["config"] | {"data": facts["schema"]["settings"]})
                return config, parse(Decisions, {"rules": config.rules, "removed": facts.get("removed", ())})
        except InputError as error:
            note(f"The settings, rules and removed items of the version {generation.id} are lost: {error}")
    return Config(), Decisions()
