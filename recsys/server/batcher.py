"""One worker thread takes all that is waiting, so batches grow with the load and nobody waits for one to fill."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Job = TypeVar("Job")
Answer = TypeVar("Answer")
MAX_WAITING = 256
MAX_WAIT_SECONDS = 2.0


class OverloadedError(Exception):
    pass


class Batcher(Generic[Job, Answer]):
    def __init__(self, work: Callable[[Sequence[Job]], Sequence[Answer | Exception]]) -> None:
        self.work, self.worker = work, ThreadPoolExecutor(1)
        self.waiting: list[tuple[Job, asyncio.Future[Answer]]] = []
        self.oldest = 0.0
        self.draining: asyncio.Task[None] | None = None

    async def ask(self, job: Job) -> Answer:
        if not self.waiting:
            self.oldest = time.monotonic()
        elif len(self.waiting) >= MAX_WAITING or time.monotonic() - self.oldest > MAX_WAIT_SECONDS:
            raise OverloadedError
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.waiting.append((job, future))
        if self.draining is None or self.draining.done():
            self.draining = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self.waiting:
            batch, self.waiting = self.waiting, []
            jobs = [job for job, _ in batch]
            try:
                answers = await asyncio.get_running_loop().run_in_executor(self.worker, self.work, jobs)
            except Exception as error:
                answers = [error] * len(jobs)
            for (_, future), answer in zip(batch, answers, strict=True):
                if future.done():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
