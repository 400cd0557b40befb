"""Training in two processes, over gloo on loopback."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import TINY_TOML
from processes import FORKS

import recsys
from recsys.nn import ranks
from recsys.nn.layers import id_table
from recsys.nn.optimiser import Optimiser, share_steps

CPU = torch.device("cpu")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def squared_error(network, rows):
    return (network["layer"](network["large"](rows * 1000)) - rows[:, None] % 3).square().sum()


def learnt_weights():
    """With a sparse table, an unused layer, and batches that do not divide among the ranks."""
    torch.manual_seed(0)
    layers = {"large": id_table(50_000, 4, 0.5), "layer": torch.nn.Linear(4, 1), "unused": torch.nn.Linear(2, 2)}
    optimiser = Optimiser(torch.nn.ModuleDict(layers), 0.1, {"": 0.1}, memory=5)
    for batches in ([7, 1, 4], [2, 9]):
        (step,) = optimiser.steppers([squared_error])
        for size in batches:
            step(torch.arange(size))
    return optimiser.average.state_dict()


def as_rank(rank, port, result):
    os.environ.update(ON_LOOPBACK, RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with ranks.joined(CPU):
        torch.save(learnt_weights(), result) if ranks.is_first() else share_steps(CPU)


def test_two_ranks_take_the_steps_that_one_would(tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    team = [
        FORKS.Process(target=as_rank, args=(rank, store.port, tmp_path / "weights"), daemon=True) for rank in (0, 1)
    ]
    for process in team:
        process.start()
    for process in team:
        process.join(60)
    assert [process.exitcode for process in team] == [0, 0]
    torch.testing.assert_close(torch.load(tmp_path / "weights"), learnt_weights(), atol=1e-4, rtol=1e-4)


def start_training(work):
    (work / "tiny.toml").write_text(TINY_TOML)
    launcher = "torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launcher += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    words = "recsys train events.parquet --items items.parquet --users users.parquet --config tiny.toml --device cpu"
    command = [sys.executable, "-m", *launcher.split(), "-m", *words.split()]
    return subprocess.Popen(command, cwd=work, env=os.environ | ON_LOOPBACK, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_torchrun_trains_and_saves_one_model(work, recommender):
    messages = (launcher := start_training(work)).communicate(timeout=300)[1]
    assert launcher.returncode == 0 and messages.count("Saved to") == 1, messages
    shared = recsys.load(work / "model")
    assert shared.id != recommender.id and shared.model.networks.ranker
    assert shared.verdict.overall[0].ndcg > 0.8 * recommender.verdict.overall[0].ndcg


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")
def test_a_killed_rank_leaves_the_old_model(work, recommender):
    launcher = start_training(work)
    assert any("repeats" in line for line in launcher.stderr)  # the tables have been read
    time.sleep(0.5)
    children = [
        id for task in Path(f"/proc/{launcher.pid}/task").iterdir() for id in (task / "children").read_text().split()
    ]
    (second,) = [id for id in children if b"\0RANK=1\0" in Path(f"/proc/{id}/environ").read_bytes()]
    os.kill(int(second), signal.SIGKILL)
    assert "Saved to" not in launcher.communicate(timeout=60)[1] and launcher.returncode
    assert recsys.load(work / "model").id == recommender.id
