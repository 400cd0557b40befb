"""Fresh without training, warm starts, forgetting and rolling back."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF, BRIEF_TOML, slow, train
from processes import run

import recsys
from recsys.bundle.folder import ModelFolder
from recsys.bundle.journal import Journal


@pytest.fixture
def model(work):
    return recsys.load(work / "model")


def events(users, items, time, **more):
    return pd.DataFrame({"user_id": users, "item_id": items, "timestamp": pd.Timestamp(time), **more})


def histories(model):
    log = model.model.log
    columns = {
        "user": model.model.users.ids.text(log.user),
        "item": model.model.items.ids.text(log.item),
        "time": log.time,
    }
    return pd.DataFrame({name: np.asarray(values) for name, values in columns.items()}).sort_values(
        [*columns], ignore_index=True
    )


def test_any_overlapping_exports_in_any_order_give_the_whole_log(shop):
    whole = pd.concat([shop.events.head(900), shop.events.head(900).sample(50, random_state=0)])  # some happen twice
    wanted, random = histories(train(whole, config={"tower": {"max_epochs": 1}})), np.random.default_rng(0)
    edges = whole.timestamp.quantile([0, 0.2, 0.4, 0.6, 0.8, 1]).tolist()
    exports = [whole[whole.timestamp.between(start, stop)] for start, stop in zip(edges, edges[2:], strict=False)]
    model = train(exports[1].head(40).drop_duplicates())
    for at in random.permutation(8):
        model.update(exports[at % 4].sample(frac=1, random_state=at))
    pd.testing.assert_frame_equal(histories(model), wanted)
    assert model.update(whole).events == 0


def test_an_event_id_or_a_type_tells_events_apart():
    log = events([1, 2], ["a", "b"], "2025-01-01", event_type="view", event_id=["e1", None])
    model = train(log)
    assert model.update(log.assign(timestamp=pd.Timestamp("2025-01-02")).head(1)).events == 0  # the same id
    assert model.update(log.assign(event_id=["e2", "e3"])).events == 1  # the second had no id to differ from
    assert model.update(log.drop(columns="event_id")).events == 0
    assert model.update(log.drop(columns="event_id").assign(event_type="purchase")).events == 2
    with pytest.raises(recsys.InputError, match="different users or times"):
        model.update(log.assign(event_id="same"))


def test_without_timestamps_only_an_identical_file_is_skipped(tmp_path):
    log = pd.DataFrame({"user_id": [1, 1, 2], "item_id": list("abc")})
    model = train(log)
    assert [model.update(part).events for part in (log, log.head(1), log.head(1))] == [0, 1, 0]
    assert model.model.log.item.tolist() == [0, 1, 0, 2]
    model.save(tmp_path)
    for _ in range(2):  # live events are not a file
        Journal(tmp_path).append([{"user_id": "2", "item_id": "a"}])
        assert model.update().events == 1


def test_new_events_move_histories_trends_and_covisitation(model):
    first = model.recommend(1).item_id[0]
    crowd = list(range(1000, 1060))
    news = [events(1, [first], "2025-05-01"), events(crowd, "P148", "2025-05-01"), events(crowd, "P149", "2025-05-02")]
    before = model.recommend("nobody", k=150).set_index("item_id")["rank"]["P149"]
    change = model.update(pd.concat(news))
    assert (change.events, change.users) == (121, 60)
    assert first not in set(model.recommend(1, k=200).item_id)
    after = model.recommend("nobody", k=150).set_index("item_id").loc["P149"]
    assert after["rank"] <= 10 < before and after.source == "trending+new_user"
    assert model.recommend(history=["P148"]).item_id[0] == "P149"


@pytest.mark.parametrize(("count", "time"), [(1, "2026-06-01"), (500, "2099-01-01")])
def test_events_from_the_future_do_not_move_the_clock(model, count, time):
    model.update(pd.concat([events(range(count), "P001", time), events(2, ["P002"], "2025-05-03")]))
    assert pd.Timestamp(model.model.clock.now, unit="us") == pd.Timestamp("2025-05-03")


def test_items_arrive_change_and_leave(model, shop):
    gone = model.recommend("nobody").item_id[0]
    arrival = shop.items.tail(1).assign(item_id="fresh")
    assert model.update(items=arrival, remove_items=[gone]).items.added == 1
    assert model.update(items=pd.DataFrame({"item_id": ["fresh"], "price": [0.01]})).items.changed == 1
    rows = model.recommend(1, where="price<0.02", titles=True)
    assert rows[["item_id", "title"]].to_numpy().tolist() == [["fresh", arrival.title.item()]]
    model.update(events(range(50), gone, "2025-05-01"))
    assert gone not in {*model.recommend([1, 9999], k=500).item_id, *model.similar("P001", k=500).item_id}


def test_a_users_new_features_change_their_list(model):
    described = model.recommend(5000, features={"interest": "garden", "age": 30})
    model.update(users=pd.DataFrame({"user_id": [5000], "interest": ["garden"], "age": [30]}))
    np.testing.assert_allclose(model.recommend(5000).score, described.score, atol=1e-5)


def test_a_forgotten_user_is_in_no_file(work, model):
    secret = "person-to-forget"
    for day in (1, 2):
        model.update(events(secret, ["P001", "P002"], f"2025-05-0{day}"))
        model.save(work / "model")
    Journal(work / "model").append(
        [{"user_id": user, "item_id": "P003", "timestamp": "2025-05-03"} for user in (secret, "8")]
    )
    (work / "people.csv").write_text(f"user_id\n{secret}\n7\n")
    assert "2 forgotten" in run("update", "--forget-users", "people.csv", cwd=work).stdout
    assert not [path for path in (work / "model").rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    for _ in ModelFolder(work / "model").generations()[1:]:
        run("rollback", cwd=work)
        older = recsys.load(work / "model")
        assert older.recommend(7).source.str.contains("new_user").all() and "7" not in set(histories(older).user)
    assert "P003" not in set(older.recommend(8, k=200).item_id)  # the others' live events stay


def test_a_damaged_old_version_does_not_keep_a_forgotten_user(work, model):
    (old,) = (work / "model" / "generations").iterdir()
    model.update(events(1, ["P001"], "2025-05-01"))
    model.save(work / "model")
    old.write_text("{}")
    model.update(forget_users=[7])
    with pytest.warns(recsys.RecsysWarning, match="so it is deleted"):
        model.save(work / "model")
    assert len(list(work.glob("model/generations/*"))) == 1


def test_rollback_steps_back_and_updates_keep_the_trainings(work, model, habitual):
    first = model.id
    trained = recsys.Recommender(habitual.model)
    ids = [trained.save(work / "model", force=True)]
    for day in range(1, 8):
        trained.update(events(1, ["P001"], f"2025-05-0{day}"))
        ids.append(trained.save(work / "model"))
    for wanted in (ids[-2], ids[-3]):
        assert wanted in run("rollback", cwd=work).stdout
    for wanted in (first, ids[-1], ids[0]):
        run("rollback", "--to", wanted[:8], cwd=work)
        assert recsys.load(work / "model").id == wanted


def test_an_update_that_changes_nothing_adds_no_version(work):
    run("update", "--events", "events.parquet", "--items", "items.parquet", "--users", "users.parquet", cwd=work)
    assert len(ModelFolder(work / "model").generations()) == 1


def test_a_model_that_clearly_loses_does_not_replace_another(work, recommender, tmp_path):
    record = recommender.model.record
    beaten = tuple(replace(result, lead=-0.1, lead_low=-0.2, lead_high=-0.01) for result in record.verdict.results)
    loser = replace(recommender.model, record=replace(record, verdict=replace(record.verdict, results=beaten)))
    with pytest.raises(recsys.RefusedError, match="loses to recent popularity"):
        recsys.Recommender(loser).save(work / "model")
    assert recsys.load(work / "model").id == recommender.id
    assert recsys.Recommender(loser).save(work / "model", force=True) == recsys.Recommender(loser).save(
        tmp_path / "new"
    )


@pytest.mark.parametrize("timed", [True, slow(False)])
def test_a_warm_start_keeps_what_was_learnt_and_grows_its_vocabulary(shop, timed):
    log = shop.events if timed else shop.events.drop(columns="timestamp")
    early, late = log.head(len(log) * 9 // 10), log.tail(len(log) // 10)
    old = train(early, shop.items, shop.users)
    arrivals = shop.items.head(3).assign(item_id=list("xyz"), brand="a new brand")
    new = recsys.train(late, pd.concat([shop.items, arrivals]), start_from=old, verbose=False)
    before, after = (model.model.schema.item_features.features[0].vocabulary for model in (old, new))
    assert after == (*before, "a new brand") and len(new.model.log) == len(early) + len(late)
    assert torch.cosine_similarity(old.model.index.vectors, new.model.index.vectors[:150]).mean() > 0.8
    assert new.verdict.overall[0].users <= late.user_id.nunique()  # judged on the new events alone
    assert next(result for result in new.verdict.overall if "popularity" in result.recommender).lead > 0
    with pytest.raises(recsys.InputError, match="stay as they were"):
        recsys.train(late, start_from=old, config={"tower": {"width": 32}})


def test_the_journal_reaches_score_and_a_warm_start_but_not_a_plain_training(work, recommender):
    first, size = recommender.recommend(1).item_id[0], len(recommender.model.log)
    Journal(work / "model").append(
        [{"user_id": user, "item_id": first, "timestamp": "2025-05-01"} for user in ("1", "777")]
    )
    (work / "recsys.toml").write_text(BRIEF_TOML)
    plain = run("train", "events.parquet", "--items", "items.parquet", "--config", "recsys.toml", cwd=work)
    assert (
        "2 events that this training did not use" in plain.stderr and len(recsys.load(work / "model").model.log) == size
    )
    run("score", "--output", "out.parquet", "-k", 200, cwd=work)
    rows = pd.read_parquet(work / "out.parquet").query("user_id in (1, 777)")
    assert (
        rows.user_id.nunique() == 2
        and first not in set(rows.item_id)
        and not rows.source.str.contains("new_user").any()
    )
    assert "did not use" not in run("train", "--from", "model", cwd=work).stderr
    assert len(recsys.load(work / "model").model.log) == size + 2


def test_the_journal_drops_what_every_kept_version_holds(work, shop):
    """The first events are in every export too. The last two only ever came live, and the login is what claims one."""
    folder, journal = work / "model", Journal(work / "model")
    exported = shop.events.tail(1500).astype(str).to_dict("records")
    visit = {"session_id": "s", "item_id": "P001", "timestamp": "2025-04-01"}
    journal.append([*exported[:-1], visit, exported[-1] | {"session_id": "s"}], {"s": "s"})
    size = journal.path.stat().st_size
    with pytest.warns(recsys.RecsysWarning, match="holds 1 events that"):
        train(shop.events, config=BRIEF, model=folder).save(folder)
    assert journal.read(0)["session_id"].to_pylist() == ["s", "s"] and journal.path.stat().st_size < size / 4
    for day in range(1, 5):
        assert journal.count(0) == 2  # a rollback to the first trainings would need them
        later, model = events(1, ["P002"], f"2025-05-0{day}"), recsys.load(folder)
        if day < 3:
            model = recsys.train(later, start_from=model, verbose=False)
        else:
            model.update(later)
        model.save(folder, force=True)
    assert journal.count(0) == 0
