"""Reading the manifests of earlier formats. Nothing else knows that there were any.

Each step turns one format's manifest into the next one's, in memory. The folder changes only when it is next saved to.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

File = TypeVar("File")

_RENAMED_IN_2 = {
    "events.taken.": "events.interactions.",
    "events.passed.": "events.unclicked.",
    ".marks.": ".details.",
    "taught.learnt": "id_rows.in_tower",
    "taught.ranker_row": "id_rows.ranker",
    "taught.click_row": "id_rows.click_ranker",
    "taught.lengths": "users.trained_lengths",
}


def migrated(format: int, facts: Any, files: Mapping[str, File]) -> tuple[Any, dict[str, File]]:
    """A manifest's facts and files, as today's format has them."""
    files = dict(files)
    for step in (_to_format_2,)[format - 1 :]:
        facts, files = step(facts, files)
    return facts, files


def _to_format_2(facts: Any, files: dict[str, File]) -> tuple[Any, dict[str, File]]:
    for old, new in _RENAMED_IN_2.items():
        files = {part.replace(old, new): file for part, file in files.items()}
    return facts, files
