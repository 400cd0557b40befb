"""A model is private at first, and then as its owner has chosen."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from processes import run

import recsys
from recsys.bundle.journal import Journal

AS_ANOTHER_ACCOUNT = """
import os, sys
import recsys

model = recsys.load(sys.argv[1])
model.recommend(1)
recsys.Recommender(model.model).save('warm')  # the account may be unable to import what that needs
os.setuid(12345)
model = recsys.Recommender(model.model)
model.save("volume")
for refused in (lambda: recsys.load("private"), lambda: model.save("private"), lambda: model.save("shared")):
    try:
        refused()
    except recsys.InputError as error:
        print(error)
"""


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(("mode", "wanted"), [(0o755, {0o700, 0o600}), (0o770, {0o770, 0o660})])
def test_an_empty_folder_becomes_private_unless_it_was_made_for_a_group(recommender, tmp_path, mode, wanted):
    tmp_path.chmod(mode)
    recsys.Recommender(recommender.model).save(tmp_path)
    assert modes(tmp_path) == wanted


def test_a_shared_model_and_a_private_output_stay_so(work):
    for output in ("out", "out.csv"):
        run("score", "--output", output, cwd=work)
    subprocess.run("chmod -R g+rX model && chmod -R go= out out.csv", shell=True, cwd=work, check=True)
    Journal(work / "model").append([{"user_id": "1", "item_id": "P001", "timestamp": "2025-05-01"}])
    for words in ("update", "rollback", "score --output out", "score --output out.csv"):
        run(*words.split(), cwd=work)
    assert modes(work / "model") == {0o750, 0o640}
    assert modes(work / "out") | modes(work / "out.csv") == {0o700, 0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second account")
def test_another_account_can_use_a_volume_that_it_does_not_own(recommender, saved):
    with tempfile.TemporaryDirectory() as name:
        (place := Path(name)).chmod(0o755)
        (place / "volume" / "lost+found").mkdir(mode=0o700, parents=True)
        (place / "volume").chmod(0o777)
        for copy in ("private", "shared"):
            shutil.copytree(saved / "model", place / copy)
        subprocess.run(["chmod", "-R", "o+rX", place / "shared"], check=True)
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        words = [sys.executable, "-c", AS_ANOTHER_ACCOUNT, saved / "model"]
        done = subprocess.run(words, cwd=place, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout.count("Cannot") == 3, done.stdout + done.stderr
        assert recsys.load(place / "volume").id == recommender.id
        assert modes(place / "volume") == {0o777, 0o700, 0o600}
