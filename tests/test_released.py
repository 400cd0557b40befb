"""What was released keeps working: its model folders, and the Python of its manual."""

import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from conftest import slow
from processes import run

import recsys
from recsys.bundle.folder import ModelFolder
from recsys.bundle.writer import roll_back
from recsys.pipeline.assembly import Assembly

FIXTURES = Path(__file__).with_name("fixtures")
USERS = [*range(1, 31), 7777, 9999]
MANUALS = re.findall(r"```python\n(.*?)```", (FIXTURES / "released_manual.md").read_text(), re.DOTALL)
QUESTIONS = {
    "ranked": lambda model: model.recommend(USERS),
    "retrieved": lambda model: model.recommend(USERS, rerank=False),
    "visitor": lambda model: model.recommend(history=["P10", "P20"], at="2025-06-01"),
    "similar": lambda model: model.similar(["P10", "P20"]),
    "predicted": lambda model: model.predict(
        pd.DataFrame({"user_id": USERS, "item_id": ["P05", "P41", "P77", "unknown"] * 8})
    ),
}


@pytest.fixture(params=["lists", "order-lines", "untimed", "types", "ratings", "clicks"])
def released(request, tmp_path):
    """A model folder of format 1, beside the answers that it gave then."""
    shutil.unpack_archive(FIXTURES / "format1" / f"{request.param}.tar.xz", tmp_path, filter="data")
    return tmp_path


def assert_answers_as_released(folder, version):
    model = recsys.load(folder / "model")
    for kind, ask in QUESTIONS.items():
        wanted = pd.read_parquet(folder / f"{version}-{kind}.parquet")
        found = ask(model)
        if "rank" in found:
            # Where a cap leaves a list short, further items now follow the first ones, so that pages join up.
            with patch.object(Assembly, "_filled", lambda self, shelf, seeds, lists, pins: lists):
                lengths = ask(model).groupby(key := found.columns[0], dropna=False).size()
            assert len(found) == len(wanted) and (kind != "ranked" or (lengths == 10).mean() > 0.4)
            found, wanted = (rows[rows[key].isin(lengths.index[lengths == 10])] for rows in (found, wanted))
        if "rating" in model.model.schema.columns and "user_id" in found:
            # In the journal, user 1 takes an item that they had rated badly. That now lifts the rejection.
            found, wanted = (rows[rows.user_id != 1] for rows in (found, wanted))
        pd.testing.assert_frame_equal(found, wanted, atol=1e-4, obj=f"{version}, {kind}")


def assert_full_and_lawful(model):
    rows = model.recommend(USERS)
    items = pd.DataFrame({name: model.model.items.attributes[name].to_pylist() for name in ("price", "brand")})
    listed = items.iloc[rows.item_id.str[1:].astype(int)].assign(user_id=rows.user_id.to_numpy())
    assert len(rows) == 10 * len(USERS) and np.isfinite(rows.score).all() and "P03" not in set(rows.item_id)
    assert (listed.price > 8).all() and listed.groupby(["user_id", "brand"]).size().max() <= 4


def test_a_released_folder_fills_the_new_shelves(released):
    model = recsys.load(released / "model")
    assert len(model.related("P10", user=2)) == 10 and len(model.rank(2, ["P10", "P20"])) == 2
    with pytest.warns(recsys.RecsysWarning, match="no true chances"):
        assert len(model.audience("P10", 5)) == 5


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
        roll_back(ModelFolder(released / "model"), generation.id)
        assert recsys.load(released / "model").recommend(2).source.str.contains("new_user").all()


@pytest.mark.parametrize("released", ["types"], indirect=True)
def test_a_released_folders_types_get_their_kinds_and_its_sessions_can_log_in(released):
    model = recsys.load(released / "model")
    model.configure({"rules": {}})

    def left_out(user, items, **options):
        return set(items) - set(model.recommend(user, k=100, **options).item_id)

    assert left_out(200, ["P50", "P51", "P52"]) == {"P51", "P52"}  # it hides what it hid, but for the impression
    assert left_out(200, ["P50", "P51", "P52"], seen="auto") == {"P51"}
    catalogue = model.item_embeddings().item_id
    anonymous = left_out("session-121", catalogue)
    model.update(pd.read_parquet(released / "later.parquet").tail(1).assign(user_id=5000, session_id=121))
    assert anonymous and anonymous <= left_out(5000, catalogue) and not left_out("session-121", catalogue)


@pytest.mark.parametrize("released", ["ratings"], indirect=True)
def test_a_released_folders_ratings_can_be_changed(released):
    model = recsys.load(released / "model")
    model.configure({"rules": {}})
    disliked = set(model.item_embeddings().item_id) - set(model.recommend(1, k=100, seen="show").item_id)
    model.update(pd.DataFrame({"user_id": 1, "item_id": list(disliked), "rating": 5, "timestamp": "2025-05-02"}))
    assert disliked and len(model.recommend(1, k=100, seen="show")) == 90


def test_training_starts_from_a_released_folder(released):
    before = recsys.load(released / "model")
    run("train", "later.parquet", "--from", "model", "--force", cwd=released)
    after = recsys.load(released / "model")
    assert_full_and_lawful(after)
    old, new = (np.stack(model.item_embeddings().embedding) for model in (before, after))
    assert 0.8 < (old * new).sum(axis=1).mean() < 1 and len(after.model.log) > len(before.model.log)


@pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")
@pytest.mark.parametrize("example", [slow(MANUALS[0]), MANUALS[1]], ids=["readme", "commands"])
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
