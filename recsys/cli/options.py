"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from recsys.errors import InputError


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


DEFAULT_MODEL = Path("model")

ModelOption = Annotated[Path, Option("--model", metavar="DIR", help="The model folder.")]
DeviceOption = Annotated[Device, Option("--device", help="auto takes a CUDA GPU if there is one.")]
FormatOption = Annotated[Format, Option("--format", help="How to print the results.")]
KOption = Annotated[int, Option("-k", help="Items per list.")]
OnlyOption = Annotated[Path | None, Option("--only-items", metavar="FILE", help="A table of the only items to show.")]
ExcludeOption = Annotated[
    Path | None, Option("--exclude-items", metavar="FILE", help="A table of items never to show.")
]
RerankOption = Annotated[bool, Option("--rerank/--no-rerank", help="Without the ranker, lists keep retrieval's order.")]
ReportOption = Annotated[Path | None, Option("--report", metavar="FILE.html", help="Also write a page with charts.")]
ExamplesOption = Annotated[
    int, Option("--report-examples", min=0, max=50, help="Put this many users' histories and lists in the report.")
]


def pairs(entries: list[str] | None, option: str) -> dict[str, str]:
    parsed = {}
    for entry in entries or []:
        name, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f'{option} takes NAME=VALUE, but got "{entry}".')
        parsed[name.strip()] = value
    return parsed
