"""A night's scoring: who is in it, what identifies it, and the work of one shard."""

import base64
import hashlib
import json
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pyarrow import parquet
from torch import Tensor

from recsys.api import inputs
from recsys.api.inputs import Ids
from recsys.api.options import Options
from recsys.api.recommender import Recommender
from recsys.batch.formats import write_tables
from recsys.batch.output import OUR_FILE, Output
from recsys.device import at_once
from recsys.errors import collecting_notes
from recsys.ingest.ids import fingerprints
from recsys.pipeline.request import UserBatch
from recsys.progress import Advance
from recsys.tensors.ragged import true_at

ROWS_AT_ONCE = 80_000
ROWS_PER_PART = (80_000, 2_000_000)  # a killed run loses at most one part
PARTS_PER_SHARD = 32


@dataclass(frozen=True)
class ShardRecord:
    parts: tuple[str, ...]
    users: int
    rows: int
    unknown_users: int
    fallback_lists: int  # for users with no history
    scored_users: int  # in this attempt
    seconds: float
    shown_items: str  # a packed bitmap

    def shown(self, n_items: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.shown_items)), np.uint8)
        return np.unpackbits(packed, count=n_items).astype(bool)


class Run:
    def __init__(
        self, recommender: Recommender, users: Ids | None, options: Options, n_shards: int, until: int | None = None
    ) -> None:
        """`until` is the place in the journal at which the run stops reading it: by default, its end as of now."""
        self.recommender, self.n_shards, self.is_everybody = recommender, n_shards, users is None
        journal = recommender.origin.journal
        if until is None:
            until = last if journal and (last := journal.last_place()) > recommender.model.journal_place else 0
        self.until, self.options = until, options
        self.people = recommender.users.everybody(until) if users is None else inputs.people(recommender.model, users)
        self.live = recommender.live_for(len(self.people) // n_shards)
        self.engine = self.live.until(until)
        self.request = options.request(self.engine)

    @cached_property
    def id(self) -> str:
        """Of the model, the options and the inputs' contents. The journal is left out: it may grow between shards."""
        people, digest, counted = self.people, hashlib.sha256(), self.live.counted
        with collecting_notes():  # they have been given
            request = self.request if self.engine is counted else self.options.request(counted)
        steering = request.steering
        facts = (
            version("recsys"),
            self.recommender.id,
            self.n_shards,
            request.k,
            request.rerank,
            request.at,
            request.eligible.seen,
            request.offset,
            steering.diversity,
            steering.exploration and steering.exploration.share,
        )
        arrays: list[Tensor] = [request.eligible.scope.allowed, *([] if steering.bias is None else [steering.bias])]
        for group in (
            steering.all_caps,
            steering.pins,
            request.context,
            request.exclusions.items if request.exclusions else None,
        ):
            arrays += group.leaves() if group else []
        if request.exclusions:
            arrays.append(fingerprints(request.exclusions.users.all_text()))
        if not self.is_everybody:
            described = self.recommender.model.schema.users.features
            n_described = 0 if people.described is None else len(people.described)
            arrays += [fingerprints(people.text), *described.encode(people.features, n_described).leaves()]
        digest.update(repr((facts, str(people.ids.type), [array.shape for array in arrays])).encode())
        for array in arrays:
            digest.update(array.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:12]

    @cached_property
    def _shard_of(self) -> Tensor:
        """By a hash of the id, so that no user changes shard when others arrive."""
        return fingerprints(self.people.text) % self.n_shards + 1

    def members(self, shard: int) -> Tensor:
        return torch.arange(len(self.people)) if self.n_shards == 1 else true_at(self._shard_of == shard)

    def score_shard(self, output: Output, shard: int, advance: Advance = lambda _: None) -> ShardRecord:
        """Write the parts that are not there yet, and then the shard's record."""
        folder, tag, members = output.work / self.id, f"{self.id}-{self.until:x}", self.members(shard)
        k = max(self.request.k, 10)
        size = max(min(max(len(members) * k // PARTS_PER_SHARD, ROWS_PER_PART[0]), ROWS_PER_PART[1]) // k, 1)
        parts = {f"part-{shard:05}-{at:05}-{tag}.parquet": places for at, places in enumerate(members.split(size))}
        with output.failures(), output.lock(f"shard-{shard}-of-{self.n_shards}"):
            there = [
                name
                for name in output.names(folder)
                if (match := OUR_FILE.fullmatch(name)) and int(match["shard"]) == shard
            ]
            for name in set(there) - set(parts):
                output.remove(folder / name)
            missing = {name: places for name, places in parts.items() if name not in there}
            n_scored, started = sum(map(len, missing.values())), time.perf_counter()
            advance(len(members) - n_scored)
            for name, rows in zip(missing, self._ahead(list(missing.values()), advance), strict=True):
                output.put(folder / name, lambda sink, rows=rows: write_tables(sink, ".parquet", [rows]))  # type: ignore[misc]
            seconds = time.perf_counter() - started
            record = self._record(output, [folder / name for name in parts], members, n_scored, seconds)
            output.put(
                folder / f"_shard-{shard:05}-{tag}.json", lambda sink: sink.write(json.dumps(asdict(record)).encode())
            )
        return record

    def _ahead(self, parts: list[Tensor], advance: Advance) -> Iterator[pa.Table]:
        """Each part's rows. The next is computed while this one is written."""
        step = max(at_once(ROWS_AT_ONCE, self.engine.device) // max(self.request.k, 10), 1)

        def compute(places: Tensor) -> pa.Table:
            batches = []
            for batch in places.split(step):
                people = self.recommender.users.with_live(self.people.take(batch), self.until)
                batches.append(self.engine.recommend(people, self.request))
                advance(len(batch))
            return pa.concat_tables(batches)

        with ThreadPoolExecutor(1) as worker:
            coming = [worker.submit(compute, places) for places in parts[:1]]
            for following in range(1, len(parts) + 1):
                rows = coming.pop().result()
                coming += [worker.submit(compute, places) for places in parts[following : following + 1]]
                yield rows

    def _record(
        self, output: Output, paths: list[PurePosixPath], members: Tensor, n_scored: int, seconds: float
    ) -> ShardRecord:
        """From the parts as they lie, so it is the same however many attempts wrote them."""
        model, n_rows = self.recommender.model, 0
        shown = np.zeros(len(model.items), bool)
        for path in paths:
            try:
                items = parquet.ParquetFile(pa.BufferReader(output.read(path))).read(["item_id"])["item_id"]
            except pa.ArrowInvalid as error:
                output.remove(path)
                raise OSError(f"the part {path.name} was damaged") from error
            rows = model.items.ids.rows(pc.unique(items).cast(pa.large_string())).numpy()
            shown[rows[rows >= 0]] = True  # the others are known only from the journal
            n_rows += len(items)
        people: UserBatch = self.people.take(members)
        journal = self.recommender.origin.journal
        is_live = torch.zeros(len(people), dtype=torch.bool)
        if journal and self.until:
            live = pc.is_in(people.text, journal.users(model.journal_place, self.until))
            is_live = torch.from_numpy(live.to_numpy(zero_copy_only=False))
        unknown = (people.rows < 0) & ~is_live
        fallback = unknown | ((model.data.events.lengths[people.rows] == 0) & ~is_live)
        bitmap = base64.b64encode(zlib.compress(np.packbits(shown).tobytes())).decode()
        return ShardRecord(
            parts=tuple(path.name for path in paths),
            users=len(people),
            rows=n_rows,
            unknown_users=int(unknown.sum()),
            fallback_lists=int(fallback.sum()),
            scored_users=n_scored,
            seconds=round(seconds, 3),
            shown_items=bitmap,
        )
