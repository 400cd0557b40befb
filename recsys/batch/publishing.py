"""Putting finished shards in the output, and `_SUCCESS` once they are all there."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from recsys.batch.guards import WHOLE, check_lists, check_shard
from recsys.batch.job import Job
from recsys.batch.output import OUR_FILE, SUCCESS, Output
from recsys.batch.run import Run, ShardRecord
from recsys.ingest.times import format_time
from recsys.parsing import parse


@dataclass(frozen=True)
class Outcome:
    finished_shards: int
    record: dict[str, Any] | None  # None while the output waits for other shards


def publish_shards(run: Run, output: Output, wanted: Sequence[int], job: Job) -> Outcome:
    """`wanted` are the shards that make the output whole."""
    with output.failures(), output.lock("publish", wait=True):
        published = [] if output.suffix else output.names(output.path)
        # A shard that ran again after the run was complete joins the others, which are published already.
        shards = _finished(run, output.path, published) | _finished(
            run, output.work / run.id, output.names(output.work / run.id)
        )
        shards = {shard: files for shard, files in shards.items() if shard in wanted}
        files = {path.name: path for shard in sorted(shards) for path in shards[shard]}
        if len(shards) < len(wanted):
            if SUCCESS not in published and not output.suffix:  # else the earlier output stays until this one is whole
                output.write_folder(files, None)
            return Outcome(len(shards), None)

        records = [parse(ShardRecord, json.loads(output.read(path))) for name, path in files.items() if name[0] == "_"]
        parts = [name for record in records for name in record.parts]
        if lost := set(parts) - set(files):
            raise OSError(f"the part {min(lost)} was removed")
        record, shard = _success(run, records, job.described()), WHOLE
        if output.suffix:
            record["shard"] = shard = WHOLE if len(wanted) == run.n_shards else f"{wanted[0]}/{run.n_shards}"
        if not job.force:
            check_shard(output, earlier := output.earlier_record(), shard)
            check_lists(output, earlier, record)
        if output.suffix:
            output.write_file((parquet.read_table(pa.BufferReader(output.read(files[name]))) for name in parts), record)
        else:
            output.write_folder(files, json.dumps(record, indent=2).encode())
        _clear_work(output, run, files.values() if shard != WHOLE else None)
        return Outcome(len(shards), record)


def _clear_work(output: Output, run: Run, own: Iterable[PurePosixPath] | None) -> None:
    """With `own`, only those of this run's files go: another shard may be at work, and is yet to be refused."""
    for path in own or ():
        output.remove(path)
    for name in output.names(output.work):
        if not name.endswith((".lock", ".json")) and (own is None or name != run.id):
            output.remove(output.work / name)


def _finished(run: Run, folder: PurePosixPath, names: Sequence[str]) -> dict[int, list[PurePosixPath]]:
    """Each shard's files, where its record is among them."""
    by_attempt: dict[tuple[int, str], list[PurePosixPath]] = {}
    for name in names:
        if (match := OUR_FILE.fullmatch(name)) and match["run"] == run.id:
            by_attempt.setdefault((int(match["shard"]), match["seen"]), []).append(folder / name)
    return {shard: paths for (shard, _), paths in by_attempt.items() if paths[0].name.startswith("_")}


def _success(run: Run, records: Sequence[ShardRecord], options: dict[str, Any]) -> dict[str, Any]:
    recommender, model = run.recommender, run.recommender.model
    counts = {name: sum(getattr(record, name) for record in records) for name in ("users", "rows", "unknown_users")}
    shown = np.zeros(len(model.items), bool)
    for record in records:
        shown |= record.shown(len(model.items))
    n_scored, seconds = sum(record.scored_users for record in records), sum(record.seconds for record in records)
    return {
        "model": recommender.id,
        "run": run.id,
        "options": options,
        "shards": run.n_shards,
        **counts,
        "resumed_users": counts["users"] - n_scored,
        "fallback_share": round(sum(record.fallback_lists for record in records) / max(counts["users"], 1), 6),
        "coverage": round(int(shown.sum()) / max(int(model.on_offer.sum()), 1), 6),
        "latest_event": format_time(model.latest_event) if model.schema.timed else None,
        "data_age_seconds": round(recommender.data_age),
        "users_per_second": round(n_scored / seconds, 1) if n_scored and seconds else None,  # of one process
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
