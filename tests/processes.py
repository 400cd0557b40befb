"""Commands as real processes. They fork from one that has imported torch, which saves two seconds each."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["recsys.cli.main", "recsys.api.training", "recsys.training.job", "torch._dynamo", "faiss"]
)


def _main(words, cwd, environment, logs):
    from recsys.cli.main import main

    os.chdir(cwd)
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT), stream)
    sys.argv = ["recsys", *words]
    main()


@dataclass
class Command:
    process: multiprocessing.Process
    logs: tempfile.TemporaryDirectory

    def _log(self, name):
        path = Path(self.logs.name, name)
        return path.read_text() if path.exists() else ""

    @property
    def stdout(self):
        return self._log("out")

    @property
    def stderr(self):
        return self._log("err")

    def wait(self, code=0):
        self.process.join(300)
        assert self.process.exitcode == code and "Traceback" not in self.stderr, self.stderr
        return self

    def kill(self):
        self.process.kill()
        self.process.join()


def start(*words, cwd, environment=None):
    logs = tempfile.TemporaryDirectory()
    process = FORKS.Process(target=_main, args=(list(map(str, words)), cwd, environment or {}, logs.name), daemon=True)
    process.start()
    return Command(process, logs)


def run(*words, cwd, code=0, environment=None):
    return start(*words, cwd=cwd, environment=environment).wait(code)


def can_unshare(*flags):
    """Whether this account may make namespaces of its own."""
    try:
        return not subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False
