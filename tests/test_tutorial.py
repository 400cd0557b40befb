"""The tutorial's commands run, and give what it shows."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from conftest import TINY_TOML, slow
from processes import run

STEPS = re.findall(
    r"^\$ (.*)\n((?:[^$`].*\n|\n)*)", (Path(__file__).parents[1] / "docs/tutorial.md").read_text(), re.MULTILINE
)


@pytest.mark.parametrize("settings", [pytest.param(TINY_TOML, id="small networks"), slow("")])
def test_the_tutorial(tmp_path, settings):
    (tmp_path / "settings.toml").write_text(settings)
    printed = {}
    for command, shown in STEPS:
        program, *words = shlex.split(command)
        if program != "recsys":
            assert subprocess.check_output([program, *words], cwd=tmp_path, text=True) == shown
            continue
        done = run(*words, *["--config", "settings.toml"] * (words[0] == "train"), cwd=tmp_path)
        printed[command] = done.stdout + done.stderr
        if "  rank  " in shown:  # its figures, and close places, depend on the processor
            assert done.stdout.split()[:5] == shown.split()[:5] and done.stdout.count("\n") == shown.count("\n")
        else:
            assert re.match(r"\D+", shown.removeprefix("...\n"))[0][:40] in printed[command]

    def first_row(start):
        return next(text for command, text in printed.items() if command.startswith(f"recsys {start}")).splitlines()[1]

    assert "candles" in first_row("related") and "lantern" in first_row("similar") and "pump" in first_row("recommend")
