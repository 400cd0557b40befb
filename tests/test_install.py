"""The install without GPU libraries. The Dockerfile is checked step by step, with no Docker engine."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_cpu_requirements_are_the_projects_own():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "requirements-cpu.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [line.partition(";")[0] for line in wanted if not line.startswith("faiss-gpu")]


def test_what_the_dockerfile_copies_installs_a_whole_recsys(tmp_path):
    steps = [shlex.split(line, comments=True) or [""] for line in (ROOT / "Dockerfile").read_text().splitlines()]
    for _, *sources, target in (step for step in steps if step[0] == "COPY"):
        (place := tmp_path / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
        for source in sources:
            assert f"!{source}\n" in (ROOT / ".dockerignore").read_text()
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, place, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, place)
    *install, source = next(step[1:] for step in steps if "--no-deps" in step)
    here = ["--no-build-isolation", "--no-index", "--target", tmp_path / "site", tmp_path / source.lstrip("/")]
    subprocess.run([sys.executable, "-m", *install, *here], check=True, capture_output=True)

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files(tmp_path / "site" / "recsys") == files(ROOT / "recsys")
    program = [tmp_path / "site" / "bin" / "recsys", "--version"]
    assert subprocess.check_output(program, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}).startswith(
        b"recsys"
    )
    assert int(next(step[1] for step in reversed(steps) if step[0] == "USER")) > 0
