"""Two processes under torchrun beside one, on this machine's CPU: python benchmarks/ranks.py TASK_FOLDER"""

import sys
import tempfile
from pathlib import Path

from common import RECSYS, command, show, tables

import recsys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]

if __name__ == "__main__":
    events, items, users = tables(task := Path(sys.argv[1]))
    options = [word for flag, path in (("--items", items), ("--users", users)) if path for word in (flag, path)]
    for name, program in (("two processes", [*TORCHRUN, "-m", "recsys"]), ("one process", RECSYS)):
        with tempfile.TemporaryDirectory() as model:
            taken, _ = command(*program, "train", events, *options, "--model", model, "--device", "cpu")
            show(name, ndcg=recsys.load(model).evaluate(task / "truth.parquet").overall[0].ndcg, seconds=taken)
