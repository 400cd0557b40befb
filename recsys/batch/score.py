"""`recsys score`: the guards, and then the shards, here or on Ray."""

from dataclasses import replace

from recsys.api.options import NOW, request_time
from recsys.api.recommender import load
from recsys.batch.cluster import LOCAL, score_on_ray
from recsys.batch.guards import check_kind, check_shard
from recsys.batch.job import Job
from recsys.batch.places import open_output
from recsys.batch.publishing import Outcome, publish_shards
from recsys.errors import InputError, RefusedError
from recsys.ingest.locations import database_of
from recsys.ingest.times import SECOND, format_time
from recsys.progress import Progress
from recsys.updating.collapse import Eligible, check_eligible

MAX_SHARDS = 10_000


def score_users(
    job: Job,
    progress: Progress,
    shard: tuple[int, int] = (1, 1),
    max_age: float | None = None,
    ray_address: str | None = None,
) -> Outcome:
    """`ray_address` is "local" for a Ray of its own, or None for no Ray."""
    index, n_shards = shard
    if not 1 <= index <= n_shards <= MAX_SHARDS:
        raise InputError(f"--shard takes I/N, with I from 1 to N and N up to {MAX_SHARDS:,}.")
    if n_shards > 1 and (ray_address or job.options.at == NOW):
        raise InputError(
            "Ray makes its own shards, so leave --shard out."
            if ray_address
            else "Shards must agree on the time, so give --at a fixed one."
        )
    if database_of(job.output) and (n_shards > 1 or ray_address not in (None, LOCAL)):
        raise InputError("A database takes all lists at once, from one machine. Give shards or a cluster a folder.")
    output = open_output(job.output)
    output.check([job.model, *job.files.values()])
    is_lone_file = output.suffix and not ray_address
    with output.failures():
        check_kind(output, earlier := output.earlier_record())
    if is_lone_file and not job.force:
        check_shard(output, earlier, f"{index}/{n_shards}")
    recommender = load(job.model, device="cpu" if ray_address else job.device)
    check_eligible(None, Eligible.of_model(recommender.model), job.force)
    if max_age is not None and not job.force and recommender.data_age > max_age:
        raise RefusedError(
            f"The model's data is {recommender.data_age / 3600:,.1f} hours old, which is over --max-age.\n"
            "Check the feed and run `recsys update`. To score anyway, add --force."
        )
    if job.options.at == NOW and (now := request_time(recommender.model, NOW)):
        job = replace(job, options=replace(job.options, at=format_time(now // SECOND * SECOND)))
    if ray_address:
        run = score_on_ray(job, recommender, ray_address, progress)
    else:
        run = job.run(recommender, n_shards)
        with progress.task("Scoring", len(run.members(index))) as advance:
            record = run.score_shard(output, index, advance)
        if resumed := record.users - record.scored_users:
            progress.say(f"Resumed: {resumed:,} users were scored already.")
    return publish_shards(run, output, [index] if is_lone_file else range(1, run.n_shards + 1), job)
