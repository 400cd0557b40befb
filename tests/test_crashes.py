"""Kills at random moments, a full disk and two writers. KILLS=100 in the environment gives the long version."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from conftest import BRIEF_TOML, slow
from processes import can_unshare, run, start

import recsys

KILLS = int(os.environ.get("KILLS", 12))
COMMANDS = {
    "train": "train fewer.parquet --items items.parquet --config recsys.toml --force",
    "build-index": "build-index --items fewer_items.parquet",
    "update": "update --events more.parquet --forget-users people.csv",
    "score": "score --output out -k 4000",
}


@pytest.fixture(scope="module")
def night(saved, shop, tmp_path_factory):
    folder = shutil.copytree(saved, tmp_path_factory.mktemp("night") / "before")
    shop.events.head(1500).to_parquet(folder / "fewer.parquet")
    shop.items.head(140).to_parquet(folder / "fewer_items.parquet")
    shop.events.tail(300).assign(timestamp=pd.Timestamp("2025-05-02")).to_parquet(folder / "more.parquet")
    (folder / "people.csv").write_text("user_id\n7\n")
    (folder / "recsys.toml").write_text(BRIEF_TOML)
    run("score", "--output", "out", "-k", 2, cwd=folder)
    return folder


def state(folder):
    """What a reader finds. Loading verifies every checksum."""
    assert (folder / "out" / "_SUCCESS").exists()
    rows = pd.util.hash_pandas_object(pd.read_parquet(folder / "out")).sum()
    return recsys.load(folder / "model").id, rows


def wait_for_writing(command, folder):
    while (
        command.process.is_alive()
        and not any(folder.glob("model/.recsys-draft-*"))
        and not any(folder.glob(".out*/*/_shard*"))
    ):
        time.sleep(0.0005)


@pytest.mark.parametrize("name", [slow(name) if name == "train" else name for name in COMMANDS])
def test_a_kill_loses_nothing(night, tmp_path, name):
    words, random = COMMANDS[name].split(), np.random.default_rng(len(name))
    undisturbed, started = shutil.copytree(night, tmp_path / "undisturbed"), time.perf_counter()
    command = start(*words, cwd=undisturbed)
    wait_for_writing(command, undisturbed)
    computing = time.perf_counter() - started
    command.wait()
    writing, before, after, kills = time.perf_counter() - started - computing, state(night), state(undisturbed), 0
    assert before != after
    while kills < KILLS / len(COMMANDS):
        folder = shutil.copytree(night, tmp_path / "killed")
        command = start(*words, cwd=folder)
        if kills % 3:  # most kills aim at the short time in which files are put in place
            wait_for_writing(command, folder)
        time.sleep(random.random() * (writing if kills % 3 else computing))
        command.kill()
        kills += command.process.exitcode == -9
        assert state(folder) in (before, after)
        run(*words, cwd=folder)
        assert state(folder) == after
        ours, theirs = ({path.name for path in place.glob("model/*/*")} for place in (folder, undisturbed))
        assert len(ours) == len(theirs) and len(ours - theirs) == (name == "update")  # an erasure holds its time
        shutil.rmtree(folder)


FULL_DISK = """
import os, shutil, subprocess, sys
from pathlib import Path
from recsys.cli.main import main
from test_crashes import COMMANDS, state

def code(words, folder):
    os.chdir(folder)
    sys.argv = ["recsys", *words.split()]
    try:
        main()
    except SystemExit as end:
        return end.code

night, scratch = map(Path, sys.argv[1:])
(disk := scratch / "disk").mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk], check=True)
for name, words in COMMANDS.items():
    assert code(words, undisturbed := shutil.copytree(night, scratch / name)) == 0
    folder = shutil.copytree(night, disk / name)
    for room in (0, 12_288):
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        assert code(words, folder) == 75, (name, room)
        assert state(folder) == state(night)
        (disk / "filler").unlink()
    assert code(words, folder) == 0 and state(folder) == state(undisturbed)
"""


@pytest.mark.skipif(not can_unshare("--map-root-user", "--mount"), reason="needs a mount namespace")
def test_a_full_disk_loses_nothing(night, tmp_path):
    words = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", FULL_DISK, night, tmp_path]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0 and "No space left" in done.stderr, done.stderr[-2000:]


def test_two_writers_lose_no_event(work, recommender):
    for user in range(4):
        pd.DataFrame({"user_id": [1000 + user], "item_id": "P001", "timestamp": "2025-05-01"}).to_csv(
            work / f"{user}.csv"
        )
    commands = [start("update", "--events", f"{user}.csv", cwd=work) for user in range(4)]
    for command in commands:
        command.process.join()
    for user, command in enumerate(commands):
        assert command.process.exitcode in (0, 75), command.stderr
        if command.process.exitcode:
            run("update", "--events", f"{user}.csv", cwd=work)
    assert len(recsys.load(work / "model").model.log) == len(recommender.model.log) + 4
