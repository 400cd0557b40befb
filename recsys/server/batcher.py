"""One worker thread takes all that is waiting, so batches grow with the load and nobody waits for one to fill."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

MAX_WAITING = 256
MAX_WAIT_SECONDS = 2.0
STUCK_SECONDS = 30.0


class OverloadedError(Exception):
    pass


class Batcher[Job, Answer]:
    def __init__(
        self,
        work: Callable[[Sequence[Job]], Sequence[Answer | Exception]],
        largest: int = MAX_WAITING,
        max_wait: float = MAX_WAIT_SECONDS,
    ) -> None:
        self.work, self.largest, self.max_wait, self.worker = work, largest, max_wait, ThreadPoolExecutor(1)
        self.waiting: deque[tuple[Job, asyncio.Future[Answer], float]] = deque()  # with the time that each came
        self.draining: asyncio.Task[None] | None = None
        self.started = 0.0  # its latest batch

    @property
    def is_stuck(self) -> bool:
        return bool(self.draining and not self.draining.done() and time.monotonic() - self.started > STUCK_SECONDS)

    async def ask(self, job: Job) -> Answer:
        now = time.monotonic()
        if len(self.waiting) >= MAX_WAITING or (self.waiting and now - self.waiting[0][2] > self.max_wait):
            raise OverloadedError
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.waiting.append((job, future, now))
        if self.draining is None or self.draining.done():
            self.draining, self.started = asyncio.create_task(self._drain()), now
        return await future

    async def _drain(self) -> None:
        while self.waiting:
            batch = [self.waiting.popleft() for _ in range(min(len(self.waiting), self.largest))]
            jobs, self.started = [job for job, _, _ in batch], time.monotonic()
            try:
                answers = await asyncio.get_running_loop().run_in_executor(self.worker, self.work, jobs)
            except Exception as error:
                answers = [error] * len(jobs)
            for (_, future, _), answer in zip(batch, answers, strict=True):
                if future.done():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
