"""Printing results."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TextIO

import pyarrow as pa

from recsys.batch.formats import csv_bytes, json_text
from recsys.cli.options import Format
from recsys.evaluation.verdict import candidate_recall, conclusion, standing
from recsys.pipeline.record import OURS, Evaluation
from recsys.progress import printable


def print_rows(rows: pa.Table, format: Format) -> None:
    if format is Format.json:
        print(json_text(rows, lines=False))
    elif format is Format.csv:
        sys.stdout.buffer.write(csv_bytes(rows, header=True))
    else:
        cells = [[_cell(value) for value in row.values()] for row in rows.to_pylist()]
        _print_table(rows.column_names, cells, sys.stdout)


def print_verdict(verdict: Evaluation | None, file: TextIO) -> None:
    if verdict is None:
        print(conclusion(verdict), file=file)
        return
    print(f"Verdict on {printable(verdict.window)}, held out ({verdict.overall[0].users:,} users):", file=file)
    rows = [
        [
            result.recommender,
            *(_cell(value) for value in (result.ndcg, result.recall)),
            ""
            if result.recommender == OURS
            else f"{result.lead:+.4f} ({result.lead_low:+.4f} to {result.lead_high:+.4f})",
            standing(result),
        ]
        for result in verdict.overall
    ]
    _print_table(["", f"NDCG@{verdict.k}", "recall", "our lead (95% interval)", ""], rows, file)
    print(conclusion(verdict), file=file)


def print_evaluation(evaluation: Evaluation, format: Format) -> None:
    rows = pa.Table.from_pylist([asdict(result) for result in evaluation.results])
    if format is Format.table:
        print_rows(rows.drop_columns(["lead", "lead_low", "lead_high"]), format)
        print(f"\n{candidate_recall(evaluation)}\n")
        print_verdict(evaluation, sys.stdout)
    else:
        print_rows(rows.append_column("candidate_recall", pa.repeat(evaluation.candidate_recall, len(rows))), format)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else printable(str(value))


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: TextIO) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), file=file)
