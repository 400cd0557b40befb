"""Timing and tasks, for our environment and the peers' alike.

A task is a folder with interactions.parquet and truth.parquet, and perhaps items.parquet and users.parquet.
"""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
RECSYS = [sys.executable, "-m", "recsys"]


def seconds(work, repeats=1, warm_up=False):
    """The median time of `work()`."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def serving_speed(recommend, users, n_calls):
    """Users per second in one batch, then the milliseconds of one user at a time."""
    recommend(users[:100])
    rate = len(users) / seconds(lambda: recommend(users), repeats=3 if len(users) < 10_000 else 1)
    sample = np.random.default_rng(0).choice(users, n_calls).tolist()
    waits = [1000 * seconds(lambda user=user: recommend([user])) for user in sample]
    return {"users_per_s": rate, "median_ms": np.median(waits), "p99_ms": np.quantile(waits, 0.99)}


def apart(work, *arguments):
    """In a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def command(*words, cwd=None):
    """Seconds and peak GiB of one process."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, words)), cwd=cwd, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, words))}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def address_of(server):
    """Of a `recsys serve` whose standard error is a pipe of text. A library's warnings may come first."""
    return next(match[1] for line in server.stderr if (match := re.search(r"at (http://\S+)\. ", line)))


def tables(task):
    """The paths of a task's events, items and users; None for one that it lacks."""
    paths = (task / f"{name}.parquet" for name in ("interactions", "items", "users"))
    return [path if path.exists() else None for path in paths]


def peer_python():
    """The peers need numpy 1, and so Python 3.12. They get an environment of their own, made on first use."""
    python = Path(os.environ.get("PEER_PYTHON", WORK / "peers" / "bin" / "python"))
    if not python.exists():
        import torch

        if not (older := shutil.which("python3.12")):
            sys.exit("The peers need python3.12 on the PATH, or their own Python in PEER_PYTHON.")
        subprocess.run([older, "-m", "venv", python.parents[1]], check=True)
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, f"torch=={torch.__version__.split('+')[0]}"], check=True)
        subprocess.run([*pip, "rectools[torch,catboost]==0.19.*", "pyarrow<20"], check=True)
    return python


def ask_peer(job, *arguments):
    words = [peer_python(), HERE / "peers.py", job, *map(str, arguments)]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def wheel(requirement):
    """A downloaded wheel, which is never installed."""
    folder = WORK / requirement
    if not any(folder.glob("*.whl")):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", folder, requirement], check=True)
    return next(folder.glob("*.whl"))


def deepctr(module):
    """Part of DeepCTR-Torch. Its __init__ asks the network for updates, so an empty package stands in for it."""
    if "deepctr_torch" not in sys.modules:
        package = sys.modules["deepctr_torch"] = ModuleType("deepctr_torch")
        package.__path__ = [f"{wheel('deepctr-torch==0.3.0')}/deepctr_torch"]
    return import_module(f"deepctr_torch.{module}")


def show(name, **figures):
    cells = (f"{key}={value:,.0f}" if abs(value) >= 1000 else f"{key}={value:.4g}" for key, value in figures.items())
    print(f"{name}: {' '.join(cells)}", flush=True)
