"""Bad input does not replace good output."""

import pandas as pd
import pytest
from conftest import BRIEF, train
from processes import run, start

import recsys
from recsys.bundle.journal import Journal

ACCIDENTS = {
    "cut short": (lambda shop: {"events": shop.events.head(1500)}, "has 1,500 events"),
    "stale": (lambda shop: {"events": shop.events[shop.events.timestamp < "2025-04-20"]}, "ends on 2025-04-19"),
    "a part is missing": (lambda shop: {"events": shop.events[shop.events.user_id > 130]}, "in a time for which"),
    "other ids": (
        lambda shop: {"events": shop.events.assign(user_id=shop.events.user_id + 1000), "users": None},
        "their ids",
    ),
    "no times": (lambda shop: {"events": shop.events.drop(columns="timestamp")}, 'column "timestamp"'),
    "a cut catalogue": (lambda shop: {"items": shop.items.head(100)}, "remove 50 of"),
    "a lost feature": (lambda shop: {"items": shop.items.drop(columns="brand")}, "item features brand"),
    "a blank one": (lambda shop: {"items": shop.items.assign(brand=None)}, "item features brand"),
    "a cut user table": (lambda shop: {"users": shop.users.head(100)}, "features for 100 users"),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_training_on_a_damaged_export_is_refused_before_it_starts(saved, shop, monkeypatch, accident):
    monkeypatch.setattr("recsys.training.job.train_model", None)
    damage, message = ACCIDENTS[accident]
    with pytest.raises(recsys.RefusedError, match=message):
        train(**vars(shop) | damage(shop), model=saved / "model")


def test_one_that_knew_no_folder_is_refused_when_it_is_saved(work, shop):
    trained = train(shop.events.head(1500))
    with pytest.raises(recsys.RefusedError, match=r"(?s)user features age, interest.*1,500 events"):
        trained.save(work / "model")
    assert trained.save(work / "model", force=True) == recsys.load(work / "model").id


def test_a_window_that_rolls_on_and_events_that_the_journal_keeps_are_no_loss(work, shop):
    live = [{"user_id": str(user), "item_id": "P001", "timestamp": "2025-05-09"} for user in range(1, 300)]
    Journal(work / "model").append(live)
    run("update", cwd=work)
    with pytest.warns(recsys.RecsysWarning, match="299 events that this training did not use"):
        train(shop.events.tail(3500), config=BRIEF, model=work / "model").save(work / "model")


@pytest.fixture
def stocked(work, shop):
    model = recsys.load(work / "model")
    model.configure({"rules": {"where": ["stock>0"]}})
    model.build_index(shop.items.assign(stock=5))
    model.save(work / "model")
    return model


@pytest.mark.parametrize("stock", [{}, {"stock": None}, {"stock": [1] * 20 + [0] * 130}])
def test_a_change_that_leaves_next_to_nothing_to_list_is_refused(work, stocked, shop, stock):
    items = shop.items.assign(**stock)
    for change in (
        lambda: stocked.build_index(items),
        lambda: stocked.update(items=items.assign(stock=items.get("stock"))),
        lambda: recsys.train(None, items, start_from=stocked),
        lambda: train(shop.events, items, model=work / "model"),
    ):
        with pytest.raises(recsys.RecsysError, match=r'\d+ pass "stock>0"|no column "stock"'):
            change()
    assert len(stocked.recommend(1)) == 10


def test_a_rule_may_narrow_the_lists_but_not_empty_them(work, stocked):
    for rules in ({"where": ["price>35"]}, {"only_items": ["P001", "P002"]}):
        stocked.configure({"rules": rules})
        stocked.save(work / "model")
    stocked.configure({"rules": {"where": ["price<0"]}})
    with pytest.raises(recsys.RefusedError, match='0 pass "price<0"'):
        stocked.save(work / "model")


def test_an_export_that_lost_its_types_does_not_turn_views_into_purchases(shop):
    model = train(shop.events.head(600).assign(event_type=["view", "purchase"] * 300))
    with pytest.raises(recsys.RefusedError, match="would count as a conversion"):
        model.update(shop.events.tail(200))
    with pytest.warns(recsys.RecsysWarning, match="count in full"):
        assert model.update(shop.events.tail(200), force=True).events == 200


@pytest.mark.parametrize("output", ["out", "out.csv"])
def test_a_run_with_next_to_no_lists_does_not_replace_the_last(work, shop, output):
    def night(users, items, *more, code=0):
        pd.DataFrame({"user_id": users}).to_csv(work / "ask.csv", index=False)
        shop.items.head(items).to_csv(work / "only.csv", index=False)
        run("score", "--output", output, "--users", "ask.csv", "--only-items", "only.csv", *more, cwd=work, code=code)
        return len(pd.read_csv(work / output) if "." in output else pd.read_parquet(work / output))

    assert night(range(1, 100), 150) == 990
    assert night([1, 2], 150) == 20  # fewer users are no accident, but none are
    assert night([], 150, code=3) == night([1, 2], 3, code=3) == night([1], 150, "--where", "price<0", code=3) == 20
    assert night([1, 2], 150, "-k", 2) == 4 and night([1, 2], 0, "--force") == 0


def test_a_model_that_was_forced_to_list_nothing_is_not_scored(work, stocked, shop):
    stocked.build_index(shop.items, force=True)
    stocked.save(work / "model")
    assert '0 pass "stock>0"' in run("score", "--output", "out", cwd=work, code=3).stderr


def test_shards_do_not_overwrite_each_others_file(work):
    commands = [start("score", "--output", "one.parquet", "--shard", f"{at}/2", cwd=work) for at in (1, 2)]
    for command in commands:
        command.process.join()
    codes = [command.process.exitcode for command in commands]
    assert sorted(codes) == [0, 3], [command.stderr for command in commands]
    for at, code in enumerate(codes, start=1):
        run("score", "--output", "one.parquet", "--shard", f"{at}/2", cwd=work, code=code)
