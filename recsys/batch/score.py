"""Lists for many users, streamed to disk a batch at a time."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa

from recsys.api.recommender import Recommender
from recsys.batch.output import write_output
from recsys.pipeline.engine import People, Request
from recsys.progress import Progress

ROWS_AT_ONCE = {"cpu": 80_000, "cuda": 1_000_000}


@dataclass
class Run:
    model: str | None
    k: int
    reranked: bool
    users: int
    unknown_users: int
    rows: int = 0
    users_per_second: float = 0


def score(recommender: Recommender, people: People, request: Request, output: Path, progress: Progress) -> Run:
    n_users, started = len(people.rows), time.perf_counter()
    reranked = request.rerank and recommender.model.ranker is not None
    run = Run(recommender.id, request.k, reranked, n_users, int((people.rows < 0).sum()))
    step = max(ROWS_AT_ONCE[recommender.device.type] // max(request.k, 10), 1)

    def batches() -> Iterator[pa.Table]:
        def start_on(start: int) -> Future[pa.Table]:
            return worker.submit(recommender.engine.recommend, people.part(start, start + step), request)

        # The next batch is computed while this one is written.
        with progress.task("Scoring", n_users) as advance, ThreadPoolExecutor(1) as worker:
            coming = start_on(0)
            for start in range(0, max(n_users, 1), step):
                rows = coming.result()
                if start + step < n_users:
                    coming = start_on(start + step)
                run.rows += len(rows)
                advance(min(step, n_users - start))
                yield rows
        run.users_per_second = round(n_users / (time.perf_counter() - started), 1)

    write_output(output, batches(), lambda: asdict(run))
    return run
