"""The same shards, run by Ray. A shard can run twice without harm, so Ray may retry it freely."""

import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from recsys.api.recommender import Recommender, load_version
from recsys.batch.job import Job
from recsys.batch.places import open_output
from recsys.batch.run import Run
from recsys.bundle.folder import Generation, ModelFolder
from recsys.errors import InputError, RecsysError, RecsysWarning, RetryableError, needs_extra
from recsys.ingest.locations import is_remote
from recsys.progress import Progress

USERS_PER_SHARD, SHARDS = 50_000, (16, 4096)
RETRIES = 5
CORES_PER_GPU = 32  # that score as many users
LOCAL = "local"
_runs: dict[str, Run] = {}  # a worker's current one


def score_on_ray(job: Job, recommender: Recommender, address: str, progress: Progress) -> Run:
    ray = _connect(address)
    try:
        # Workers start in other folders.
        files = {name: _absolute(path) for name, path in job.files.items()}
        job = replace(job, model=job.model.absolute(), output=_absolute(job.output), files=files)
        run = job.run(recommender, 1)
        # It follows from the users alone, so a run resumes on a cluster of another size.
        run.n_shards = min(max(len(run.people) // USERS_PER_SHARD, SHARDS[0]), SHARDS[1])
        gpus = gpus_per_task(job.device, ray.cluster_resources())
        job = replace(job, device="cuda" if gpus else "cpu")  # a worker sees only the GPU that Ray gave it
        task = ray.remote(
            num_cpus=1, num_gpus=gpus, max_calls=0, max_retries=RETRIES, retry_exceptions=[RetryableError]
        )
        work, agreed = task(_score_shard), (recommender.origin.generation, run.n_shards, run.until, run.id)
        waiting = [work.remote(job, shard, *agreed) for shard in range(1, run.n_shards + 1)]
        with progress.task("Scoring on Ray", len(run.people)) as advance:
            while waiting:
                (done,), waiting = ray.wait(waiting)
                advance(ray.get(done))
        return run
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), RecsysError):
            raise cause from None
        raise RetryableError(
            f"Ray failed: {str(error).strip().splitlines()[-1]}\nRun again to go on from here."
        ) from error
    finally:
        ray.shutdown()


def gpus_per_task(device: str, resources: Mapping[str, float]) -> int:
    """Under "auto", the cluster's GPUs score only if they are faster than all its cores."""
    n_gpus = resources.get("GPU", 0)
    if device in ("auto", "cpu"):
        return int(device == "auto" and n_gpus * CORES_PER_GPU > resources.get("CPU", 0))
    if not device.startswith("cuda") or not n_gpus:
        raise InputError(f'The Ray cluster has no device "{device}". Use --device auto or --device cpu.')
    return 1


def _connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:  # so that it listens on loopback alone
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ImportError as error:
        raise needs_extra("ray", "--engine ray") from error
    own: dict[str, Any] = {"include_dashboard": False, "object_store_memory": 2**27} if address == LOCAL else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except ValueError as error:
        raise InputError(f'"{address}" is not the address of a Ray cluster: {error}') from error
    except (OSError, RuntimeError) as error:
        raise RetryableError(f"Cannot reach Ray at {address}: {error}") from error
    return ray


def _absolute(path: str) -> str:
    return path if is_remote(path) else str(Path(path).expanduser().absolute())


def _score_shard(job: Job, shard: int, generation: Generation, n_shards: int, until: int, run_id: str) -> int:
    warnings.simplefilter("ignore", RecsysWarning)  # the driver gives the same notes
    torch.set_num_threads(1)
    if (run := _runs.get(run_id)) is None or run.until != until:
        _runs.clear()
        run = _runs[run_id] = job.run(_model(job.model, generation, job.device), n_shards, until)
    if run.id != run_id:
        raise InputError("A worker sees other inputs or another recsys than the driver. They must share both.")
    return run.score_shard(open_output(job.output), shard).users


@cache
def _model(folder: Path, generation: Generation, device: str) -> Recommender:
    return load_version(ModelFolder(folder), generation, device, verify=True)
