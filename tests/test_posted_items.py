"""POST /items: in force at once, in every interface, and until a later table says otherwise."""

import pandas as pd
import pytest
from conftest import BRIEF, train
from processes import run
from serving import serving
from test_lists import assert_same_lists

import recsys
from recsys.api.posted_items import store_items


def post(folder, *items):
    model = recsys.load(folder)
    store_items(model.model, model.origin.journal, items)


def dear(folder):
    return set(recsys.load(folder).recommend(history=[], where="price>5000").item_id)


def test_a_change_is_in_force_for_the_next_request_and_gives_the_lists_that_an_update_does(work, saved, shop):
    top, updated = recsys.load(work / "model").recommend(3).item_id[0], recsys.load(saved / "model")
    launch = shop.items.head(1).assign(item_id="launch")
    for rows in (launch, pd.DataFrame({"item_id": [top], "price": [9000.0]})):
        updated.update(items=rows)
    with serving(work) as (client, server):
        assert client.post(
            "/items", content=launch.to_json(orient="records"), headers={"content-type": "application/json"}
        ).json() == {"stored": 1, "added": 1}
        assert client.post("/items", json={"item_id": top, "price": 9000}).json() == {"stored": 1, "added": 0}
        for options in ({"k": 200}, {"where": "price>5000"}, {"explain": True}):
            rows = client.post("/recommend", json={"user_id": 3, **options}).json()["items"]
            assert_same_lists(pd.DataFrame(rows), updated.recommend(3, **options))
        assert (
            client.post("/similar", json={"item_id": "launch"}).json()["items"][0]["item_id"]
            == updated.similar("launch").item_id[0]
        )
        client.post("/events", json={"user_id": 3, "item_id": "P100"}).raise_for_status()
        many = [{"item_id": id, "price": None, "title": "x" * 200} for id in shop.items.item_id if id != top]
        client.post("/items", json=many).raise_for_status()
        rows = client.post("/recommend", json={"user_id": 3, "where": "price>0"}).json()["items"]
        assert {row["item_id"] for row in rows} == {top, "launch"}
        server.kill()
    run("score", "--output", "out.parquet", "--where", "price>5000", cwd=work)
    assert set(pd.read_parquet(work / "out.parquet").item_id) == {top} == dear(work / "model")


@pytest.mark.parametrize(
    ("item", "message"),
    [({"prise": 1}, 'Did you mean "price"'), ({"price": "cheap"}, "not a number"), ({"item_id": " "}, "blank")],
)
def test_a_bad_item_stores_nothing(work, item, message):
    with pytest.raises(recsys.InputError, match=message):
        post(work / "model", {"item_id": "P001", "price": 9000}, {"item_id": "P002"} | item)
    assert not dear(work / "model")


def test_the_later_word_on_an_item_holds_through_updates_rollbacks_and_trainings(work, shop):
    folder = work / "model"

    def change(step):
        step(model := recsys.load(folder))
        model.save(folder)

    post(folder, {"item_id": "P001", "price": 9000}, {"item_id": "P002", "price": 9000})
    change(lambda model: model.update(items=shop.items.query("item_id == 'P002'"), remove_items="P003"))
    post(folder, {"item_id": "P002", "title": "Renamed"}, {"item_id": "P003", "price": 9000})
    assert dear(folder) == {"P001"}
    change(lambda model: model.build_index(shop.items))
    assert not dear(folder)
    run("rollback", cwd=work)
    post(folder, {"item_id": "P004", "price": 9000})
    train(shop.events, config=BRIEF, model=folder).save(folder, force=True)
    assert dear(folder) == {"P001", "P004"}
    trained = train(shop.events, shop.items, config=BRIEF, model=folder)
    post(folder, {"item_id": "P005", "price": 9000})
    trained.save(folder, force=True)
    assert dear(folder) == {"P005"}
