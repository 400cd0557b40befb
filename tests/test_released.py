"""What was released keeps working: its model folders, and the Python of its manual."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import run

import recsys
from recsys.bundle.folder import ModelFolder

FIXTURES = Path(__file__).with_name("fixtures")
USERS = [*range(1, 31), 7777, 9999]
QUESTIONS = {
    "ranked": lambda model: model.recommend(USERS),
    "retrieved": lambda model: model.recommend(USERS, rerank=False),
    "visitor": lambda model: model.recommend(history=["P10", "P20"], at="2025-06-01"),
    "similar": lambda model: model.similar(["P10", "P20"]),
    "predicted": lambda model: model.predict(
        pd.DataFrame({"user_id": USERS, "item_id": ["P05", "P41", "P77", "unknown"] * 8})
    ),
}


@pytest.fixture(params=["lists", "order-lines", "untimed", "clicks"])
def released(request, tmp_path):
    """A model folder of format 1, beside the answers that it gave then."""
    shutil.unpack_archive(FIXTURES / "format1" / f"{request.param}.tar.xz", tmp_path, filter="data")
    return tmp_path


def assert_answers_as_released(folder, version):
    model = recsys.load(folder / "model")
    for kind, ask in QUESTIONS.items():
        wanted = pd.read_parquet(folder / f"{version}-{kind}.parquet")
        pd.testing.assert_frame_equal(ask(model), wanted, atol=1e-4, obj=f"{version}, {kind}")


def assert_full_and_lawful(model):
    rows = model.recommend(USERS)
    items = pd.DataFrame({name: model.model.items.attributes[name].to_pylist() for name in ("price", "brand")})
    listed = items.iloc[rows.item_id.str[1:].astype(int)].assign(user_id=rows.user_id.to_numpy())
    assert len(rows) == 10 * len(USERS) and np.isfinite(rows.score).all() and "P03" not in set(rows.item_id)
    assert (listed.price > 8).all() and listed.groupby(["user_id", "brand"]).size().max() <= 4


def test_a_released_folder_gives_its_answers_and_is_not_written_to(released):
    before = {path: path.read_bytes() for path in (released / "model").rglob("*") if path.is_file()}
    assert_answers_as_released(released, "current")
    info = run("info", cwd=released).stdout
    assert all(words in info for words in ("price>8", "2 live events", "from train", "from update", "Verdict on"))
    assert before == {path: path.read_bytes() for path in (released / "model").rglob("*") if path.is_file()}


def test_a_released_folder_rolls_back_and_is_saved_again_unchanged(released):
    run("rollback", cwd=released)
    assert_answers_as_released(released, "previous")
    recsys.load(released / "model").save(released / "model")
    assert_answers_as_released(released, "previous")


def test_a_released_folder_takes_updates_and_erasures(released):
    model, later = recsys.load(released / "model"), pd.read_parquet(released / "later.parquet")
    old = model.id
    assert model.update(later).events == len(later) + 2  # and the journal's
    model.save(released / "model")
    assert_full_and_lawful(recsys.load(released / "model"))
    run("rollback", "--to", old, cwd=released)
    assert_answers_as_released(released, "current")

    model = recsys.load(released / "model")
    model.update(forget_users=[2])
    model.save(released / "model")
    for generation in ModelFolder(released / "model").generations():
        ModelFolder(released / "model").roll_back(generation.id)
        assert recsys.load(released / "model").recommend(2).source.str.contains("new_user").all()


def test_training_starts_from_a_released_folder(released):
    before = recsys.load(released / "model")
    run("train", "later.parquet", "--from", "model", "--force", cwd=released)
    after = recsys.load(released / "model")
    assert_full_and_lawful(after)
    old, new = (np.stack(model.item_embeddings().embedding) for model in (before, after))
    assert 0.8 < (old * new).sum(axis=1).mean() < 1 and len(after.model.log) > len(before.model.log)


@pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")
@pytest.mark.parametrize(
    "example",
    re.findall(r"```python\n(.*?)```", (FIXTURES / "released_manual.md").read_text(), re.DOTALL),
    ids=["readme", "commands"],
)
def test_the_released_manuals_python_runs_unchanged(shop, example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events, later = shop.events.iloc[:2500], shop.events.iloc[2500:2800]
    names = {
        "events": events,
        "items": shop.items,
        "users": shop.users,
        "pairs": later[["user_id", "item_id"]],
        "later_events": later,
        "new_items": shop.items.iloc[5:],
    }
    exec(example, names)
    assert len(names["recommender"].recommend(7)) == 10
