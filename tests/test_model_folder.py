"""Guarantee 5, and a changing catalogue."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import train

import recsys
from recsys.bundle.folder import POINTER, ModelFolder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "model", tmp_path / "model")


def test_a_reloaded_model_ranks_the_same(shop, recommender):
    fresh = train(shop.events, shop.items, shop.users)
    pd.testing.assert_frame_equal(fresh.recommend(range(30)), recommender.recommend(range(30)))


def test_the_folder_is_private(saved):
    assert not any(path.stat().st_mode & 0o077 for path in [saved / "model", *(saved / "model").rglob("*")])


def test_every_damaged_file_is_named(folder):
    for path in [*folder.glob("files/*"), *folder.glob("generations/*")]:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(recsys.InputError, match=path.name):
            recsys.load(folder)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade recsys"),
        ({"generations": [{"id": "../../x", "made_by": "", "created": ""}]}, "damaged"),
        ({"generations": 3}, "damaged"),
    ],
)
def test_a_strange_pointer_is_refused(folder, change, message):
    (folder / POINTER).write_text(json.dumps(json.loads((folder / POINTER).read_text()) | change))
    with pytest.raises(recsys.InputError, match=message):
        recsys.load(folder)


def test_other_peoples_files_are_left_alone(recommender, folder, shop, tmp_path):
    with pytest.raises(recsys.RefusedError, match="holds files but no model"):
        recommender.save(tmp_path)
    (folder / "files" / "notes.txt").write_text("mine")
    model, trained = recsys.load(folder), recommender.id
    for size in range(149, 142, -1):
        model.build_index(shop.items.head(size))
        model.save(folder)
    kept = [generation.id for generation in ModelFolder(folder).generations()]
    assert len(kept) == len(list(folder.glob("generations/*"))) == 5 and kept[-1] == trained
    assert (folder / "files" / "notes.txt").read_text() == "mine"
    assert len(list(folder.glob("files/*.safetensors"))) == 6  # shared by all five


@pytest.mark.parametrize("failure", ["os._exit(9)", "raise OSError(28, 'No space left on device')"])
@pytest.mark.parametrize("writes", [2, 10**6])
def test_a_failed_save_leaves_the_previous_model(folder, recommender, saved, failure, writes):
    script = f"""
import os, sys, pandas, recsys
from recsys.bundle import writer
publish, left = writer.publish, [{writes}]
def failing(draft, path):
    left[0] -= 1
    if not left[0] or path.name == writer.POINTER:
        {failure}
    return publish(draft, path)
writer.publish = failing
model = recsys.load(sys.argv[1])
model.build_index(pandas.read_parquet(sys.argv[2]).head(140))
model.save(sys.argv[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script, folder, saved / "items.parquet"], capture_output=True, text=True
    )
    assert done.returncode == 9 or "RetryableError" in done.stderr
    pd.testing.assert_frame_equal(recsys.load(folder).recommend(1), recommender.recommend(1))
    recommender.save(folder)
    assert sorted(path.name for path in folder.rglob("*")) == sorted(path.name for path in (saved / "model").rglob("*"))


def test_a_new_index_does_not_undo_a_newer_model(folder, habitual):
    stale = recsys.load(folder)
    stale.build_index()
    recsys.Recommender(habitual.model).save(folder, force=True)
    with pytest.raises(recsys.RetryableError, match="changed"):
        stale.save(folder)


def test_a_new_catalogue_needs_no_training(folder, shop):
    model = recsys.load(folder)
    gone = model.recommend(1).item_id[0]
    items = shop.items[shop.items.item_id != gone].copy()
    items.loc[items.index[:2], "price"] *= 3
    arrivals = shop.items[shop.items.brand.isin(["brand 3", "brand 4"])].groupby("brand").head(1)
    change = model.build_index(pd.concat([items, arrivals.assign(item_id="new " + arrivals.brand)]))
    model.save(folder)
    assert (change.added, change.changed, change.removed) == (2, 2, 1)

    model = recsys.load(folder)
    assert gone not in set(model.recommend([1, 9999], k=500).item_id)
    for brand in arrivals.brand:
        rows = model.recommend(history=items.item_id[items.brand == brand][:5], only_items="new " + arrivals.brand)
        assert rows.item_id[0] == f"new {brand}" and rows.source.str.endswith("+new_item").all()


def test_a_cut_off_catalogue_needs_force(folder, shop):
    model = recsys.load(folder)
    with pytest.raises(recsys.RefusedError, match="remove 50 of"):
        model.build_index(shop.items.head(100))
    with pytest.raises(recsys.InputError, match='no column "price"'):
        model.build_index(shop.items.drop(columns="price"))
    assert model.build_index(shop.items.head(100), force=True).removed == 50
