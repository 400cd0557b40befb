"""One self-contained HTML page: the verdict, its segments and the learning curves."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby, zip_longest
from pathlib import Path
from string import Template

import pyarrow.compute as pc

from recsys.errors import InputError, RefusedError, RetryableError
from recsys.evaluation import charts
from recsys.evaluation.verdict import CLICK_HEADER, candidate_recall, click_row, conclusion, side_lines, standing
from recsys.model.record import EVERYBODY, ClickResult, Evaluation, TrainingRecord
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import UserBatch
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import true_at

MARK = b'<meta name="generator" content="recsys">'
EXAMPLE_LENGTH = 10


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"Cannot write a report to {path}. Name an .html file in a folder that exists.")
    if path.exists() and not (path.is_file() and MARK in path.read_bytes()[:200]):
        raise RefusedError(f"{path} is not an earlier report. Move it, or choose another name.")


def write_report(
    path: Path, engine: Engine, evaluation: Evaluation | None, facts: Iterable[tuple[str, str]], examples: int
) -> None:
    check_report_path(path)
    parts = [
        f"<p>recsys report</p><h1>{escape(conclusion(evaluation))}</h1>",
        *(_verdict(evaluation) if evaluation else []),
        *(_clicks(evaluation.clicks) if evaluation and evaluation.clicks else []),
        *_curves(engine.model.record),
        "<h2>The data and the model</h2>",
        _table([], facts),
        *(_examples(engine, examples) if examples else []),
    ]
    page = Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(body="\n".join(parts))
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise RetryableError(f"Cannot write {path}: {error}.") from error


def _verdict(evaluation: Evaluation) -> Iterator[str]:
    overall, ndcg = evaluation.overall, f"NDCG@{evaluation.k}"
    yield (
        f"<p>Judged on {escape(evaluation.window)}, which the model had not seen, for {overall[0].users:,} users. "
        f"{f'The goal is {escape(evaluation.goal)}. ' if evaluation.goal else ''}"
        f"{ndcg} is 1 when the items that a user went on to like head their list, and 0 when none is on it. "
        "A lead whose interval crosses the line could be chance.</p>"
    )
    yield _cards({ndcg: charts.bars(overall), "Our lead, with its 95% interval": charts.intervals(overall[1:])})
    header = ["", ndcg, "Recall", "Hit rate", "MAP", "Coverage", "Novelty (bits)", "We are"]
    rows = (
        [
            result.recommender,
            *(f"{value:.4f}" for value in (result.ndcg, result.recall, result.hit_rate, result.map)),
            f"{result.coverage:.1%}",
            f"{result.novelty:.1f}",
            standing(result),
        ]
        for result in overall
    )
    yield _table(header, rows)
    yield f"<p>{candidate_recall(evaluation)}</p>"
    segments = {name: list(results) for name, results in groupby(evaluation.results, lambda result: result.segment)}
    del segments[EVERYBODY]
    yield f"<h2>{ndcg} by segment</h2><p>The same lists, judged on only part of what users did next.</p>"
    yield from (f"<p>{escape(line)}</p>" for line in side_lines(evaluation))
    yield _cards(
        {
            f"{name.capitalize()} ({results[0].users:,} users)": charts.bars(results)
            for name, results in segments.items()
        }
    )


def _clicks(results: Sequence[ClickResult]) -> Iterator[str]:
    yield (
        f"<h2>Predicting clicks</h2><p>On {results[0].rows:,} shown rows. AUC is the chance that a clicked row "
        "outscores an unclicked one. Predictions that can be taken at face value lie on the diagonal.</p>"
    )
    yield _cards({"Calibration, by tenth of the predictions": charts.calibration(results[0])})
    yield _table(CLICK_HEADER, map(click_row, results))


def _curves(record: TrainingRecord) -> Iterator[str]:
    cards = {}
    if towers := record.tower_curve:
        cards["Towers: validation NDCG@100 (higher is better)"] = charts.curve(towers, max(towers), 1, "check")
    if ranker := record.ranker_curve:
        cards["Ranker: held-out loss (lower is better)"] = charts.curve(ranker, min(ranker), 0, "check")
    if cards:
        yield "<h2>Learning curves</h2><p>The dot marks the best point.</p>" + _cards(cards)


def _examples(engine: Engine, count: int) -> Iterator[str]:
    model, request = engine.model, engine.request(EXAMPLE_LENGTH, rerank=True)
    active = true_at(model.log.lengths > 0)
    yield "<h2>Example users</h2><p>This part holds personal data.</p>"
    for row in active[scramble(active, model.config.seed).argsort()[:count]].split(1):
        items = model.log.histories(row).item[-EXAMPLE_LENGTH:].flip(0)
        history = pc.coalesce(model.titles(items.numpy()), model.items.ids.text(items)).to_pylist()
        person = UserBatch(model.users.ids.text(row), row)
        listed = [
            entry.get("title") or entry["item_id"]
            for entry in engine.recommend(person, request, titles=True).to_pylist()
        ]
        yield _table([f"User {person.ids[0]}: latest items", "Recommended"], zip_longest(history, listed, fillvalue=""))


def _cards(cards: dict[str, str]) -> str:
    sections = (f"<section><h3>{escape(title)}</h3>{chart}</section>" for title, chart in cards.items())
    return f'<div class="cards">{"".join(sections)}</div>'


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f'<div class="scroll"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'
