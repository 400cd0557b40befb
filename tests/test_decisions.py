"""Guarantee 7: what an operator decided holds until they undo it."""

import pandas as pd
import pytest
import torch
from conftest import BRIEF, BRIEF_TOML, slow, train
from processes import run
from test_updates import events, histories

import recsys
from recsys.bundle.folder import ModelFolder
from recsys.bundle.format import version_of
from recsys.bundle.writer import roll_back, writing

RULES = {"where": ["price>10"], "max_per": {"brand": 30}}


def listed(folder):
    return set(recsys.load(folder).recommend("nobody", k=500).item_id)


def changed(folder, change):
    change(model := recsys.load(folder))
    model.save(folder)


def test_the_weekly_training_keeps_rules_removals_settings_and_tables(shop, tmp_path):
    log = shop.events.assign(
        what=["gaze", "buy", "buy", "buy"] * (len(shop.events) // 4) + ["buy"] * (len(shop.events) % 4)
    )
    log.rename(columns={"user_id": "who"}).to_parquet(tmp_path / "events.parquet")
    shop.items.to_parquet(tmp_path / "items.parquet"), shop.users.to_parquet(tmp_path / "users.parquet")
    (tmp_path / "first.toml").write_text(BRIEF_TOML)
    (tmp_path / "rules.toml").write_text("rules.where = ['price>10']")
    (tmp_path / "gone.csv").write_text("item_id\nP001\n")
    reading = "--column user_id=who --column event_type=what --event-kind gaze=view --config first.toml"
    run(*f"train events.parquet --items items.parquet --users users.parquet {reading}".split(), cwd=tmp_path)
    run("update", "--config", "rules.toml", "--remove-items", "gone.csv", cwd=tmp_path)
    before = recsys.load(tmp_path / "model").model
    said = run("train", "events.parquet", cwd=tmp_path).stderr
    after = recsys.load(tmp_path / "model").model
    assert all(words in said for words in ("rules.where", "data.event_kinds", "1 removed", "item table", "user table"))
    assert (after.config.tower, after.schema) == (before.config.tower, before.schema)
    assert torch.equal(after.users.features.tokens, before.users.features.tokens)
    assert listed(tmp_path / "model") == set(shop.items.query("price > 10").item_id) - {"P001"}

    shop.events.head(300).to_parquet(tmp_path / "other.parquet")
    run("train", "other.parquet", "--fresh", "--force", "--config", "first.toml", cwd=tmp_path)
    assert listed(tmp_path / "model") == set(shop.events.head(300).item_id)


def test_a_removed_item_stays_out_until_it_is_restored(work, shop):
    folder, stale = work / "model", recsys.load(work / "model")
    with pytest.warns(recsys.RecsysWarning, match="does not know 1 of the 2"):
        changed(folder, lambda model: model.update(remove_items=["P001", "coming"]))
    more = pd.concat([shop.items, shop.items.head(1).assign(item_id="coming")])
    stale.save(folder)
    assert "P001" not in listed(folder)
    changed(folder, lambda model: model.build_index(more))
    changed(folder, lambda model: model.update(items=more))
    recsys.train(None, more, start_from=folder, verbose=False).save(folder, force=True)
    assert (
        listed(folder) == set(more.item_id) - {"P001", "coming"} == set(recsys.load(folder).item_embeddings().item_id)
    )
    changed(folder, lambda model: model.update(restore_items="P001"))
    assert listed(folder) == set(shop.items.item_id)
    assert "1 items are now removed" in run("rollback", cwd=work).stderr


def test_a_decision_that_is_made_during_a_training_holds(work, shop):
    trained = train(shop.events, shop.items, shop.users, BRIEF, model=work / "model")
    changed(work / "model", lambda model: (model.configure({"rules": RULES}), model.update(remove_items="P149")))
    trained.save(work / "model")
    assert listed(work / "model") == set(shop.items.query("price > 10").item_id) - {"P149"}


def test_a_training_replaces_a_damaged_model_and_keeps_its_decisions(work, shop):
    changed(work / "model", lambda model: model.update(remove_items="P149"))
    for path in work.glob("model/files/*.safetensors"):
        path.write_bytes(b"")
    train(shop.events, shop.items, model=work / "model").save(work / "model")
    assert len(listed(work / "model")) == 149


def users_of(model):
    return set(model.model.users.ids.all_text().to_pylist())


@pytest.mark.parametrize("timed", [True, slow(False)])
def test_an_erased_person_does_not_return(shop, tmp_path, timed):
    """In the exports, only a later login shows that the anonymous events of "tablet" were theirs too."""
    folder, named = tmp_path / "model", {"user_id": {7: "secret-person"}}
    log, users = (table.replace(named).astype({"user_id": "str"}) for table in (shop.events.head(2500), shop.users))
    tablet = events([None, "secret-person"], ["P001", "P002"], "2025-02-20", session_id="tablet")
    log, later = (table if timed else table.drop(columns="timestamp") for table in (log, tablet))
    train(log, shop.items, users).save(folder)
    stale = recsys.load(folder)
    changed(folder, lambda model: model.update(forget_users=["secret-person"]))
    size, whole = len(recsys.load(folder).model.log), pd.concat([log, later])
    accidents = {
        "an earlier handle": lambda: stale.save(folder),
        "the same export": lambda: changed(folder, lambda model: model.update(log, users=users)),
        "the next export": lambda: changed(folder, lambda model: model.update(later)),
        "a training": lambda: train(whole, shop.items, users, model=folder).save(folder, force=True),
        "one that knows no folder": lambda: train(whole, shop.items, users).save(folder, force=True),
        "a warm start": lambda: recsys.train(later, users=users, start_from=folder, verbose=False).save(
            folder, force=True
        ),
        "a rollback": lambda: roll_back(ModelFolder(folder), ModelFolder(folder).generations()[-1].id),
    }
    for name, accident in accidents.items():
        accident()
        model = recsys.load(folder)
        assert not {"secret-person", "tablet"} & users_of(model) and len(model.model.log) == size, name
    assert not [path for path in folder.rglob("*") if path.is_file() and b"secret-person" in path.read_bytes()]

    model.save(tmp_path / "copy")
    copy = recsys.load(tmp_path / "copy")
    assert copy.update(later).dropped_rows == {"of an erased person": 2}
    changed(folder, lambda model: model.update(restore_users="secret-person"))
    assert recsys.load(folder).update(later.iloc[::-1]).events == 2


def test_an_erased_person_who_comes_back_starts_afresh(work, shop, monkeypatch):
    now = pd.Timestamp.now("UTC").tz_localize(None)
    with monkeypatch.context() as patch:
        patch.setattr("recsys.data.erasures.wall_clock", lambda: pd.Timestamp("2025-05-01").value // 1000)
        changed(work / "model", lambda model: model.update(forget_users=7))
    theirs = pd.concat([events(7, ["P003"], "2025-05-03"), events(7, ["P004"], now + pd.Timedelta(days=400))])
    changed(work / "model", lambda model: model.update(pd.concat([shop.events, theirs])))
    assert histories(recsys.load(work / "model")).query("user == '7'").item.tolist() == ["P003"]


def test_erasing_a_large_part_of_the_users_needs_force(work):
    with pytest.raises(recsys.RefusedError, match="erase 199 of"):
        recsys.load(work / "model").update(forget_users=range(1, 200))


def test_decisions_on_the_demo_hold_for_it_but_not_for_a_real_model(recommender, tmp_path):
    with writing(ModelFolder(tmp_path)) as writer:
        writer.add(version_of(recommender.model), "demo")
    for item in ("P001", "P002"):
        changed(tmp_path, lambda model, item=item: model.update(remove_items=item))
    assert len(listed(tmp_path)) == 148
    recsys.Recommender(recommender.model).save(tmp_path)
    assert len(listed(tmp_path)) == 150
