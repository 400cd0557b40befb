"""Guarantees 1, 2 and 4: full and lawful lists, the same whatever the batch, for strangers too."""

import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import recsys
from recsys.config import IndexConfig
from recsys.pipeline import stages

INDEXES = {
    "exact": IndexConfig(),
    "flat": IndexConfig(engine="faiss"),
    "approximate": IndexConfig(exact_up_to=0, recall=0.5),
}


def with_index(recommender, kind):
    model = recommender.model
    changed = recsys.Recommender(replace(model, config=replace(model.config, index=INDEXES[kind])))
    changed.build_index()
    return changed


def assert_same_lists(left, right):
    """Items may differ only where their scores do not."""
    assert left[["user_id", "rank"]].to_numpy().tolist() == right[["user_id", "rank"]].to_numpy().tolist()
    np.testing.assert_allclose(left.score, right.score, atol=1e-4)
    assert (left.item_id.to_numpy() == right.item_id.to_numpy()).mean() > 0.99


@pytest.mark.parametrize("kind", INDEXES)
@pytest.mark.parametrize("repeats", [False, True])
def test_lists_are_full_and_lawful_under_any_filter(recommender, habitual, shop, kind, repeats):
    model = with_index(habitual if repeats else recommender, kind)
    assert model.model.schema.repeats == repeats
    assert (model.model.index.facts.kind == "approximate") == (kind == "approximate")
    catalogue = sorted(set(shop.events.item_id if repeats else shop.items.item_id))
    seen = shop.events.groupby("user_id").item_id.agg(set)
    random = np.random.default_rng(0)
    for _ in range(25):
        only, exclude = (
            list(random.choice(catalogue, size, replace=False)) for size in random.choice([0, 1, 7, 40, 120], 2)
        )
        only = only if random.random() < 0.6 else None
        k, users = int(random.choice([1, 10, 45, 500])), [*random.choice(seen.index, 6, replace=False), 9999]
        rows = model.recommend(users, k, only_items=only, exclude_items=exclude, rerank=random.random() < 0.7)
        for user in users:
            eligible = set(catalogue if only is None else only) - set(exclude)
            eligible -= set() if repeats else seen.get(user, set())
            own = rows[rows.user_id == user]
            assert len(own) == own.item_id.nunique() == min(k, len(eligible))
            assert set(own.item_id) <= eligible
            assert own["rank"].tolist() == list(range(1, len(own) + 1))
            assert own.score.is_monotonic_decreasing and np.isfinite(own.score).all()


@pytest.mark.parametrize("kind", INDEXES)
@pytest.mark.parametrize("rerank", [False, True])
def test_a_list_does_not_depend_on_its_batch(recommender, habitual, monkeypatch, kind, rerank):
    users = list(range(1, 41))
    for model in (with_index(recommender, kind), with_index(habitual, kind)):
        together = model.recommend(users, rerank=rerank)
        assert_same_lists(together, pd.concat(model.recommend(user, rerank=rerank) for user in users))
        with monkeypatch.context() as patch:
            patch.setattr(stages, "CANDIDATES_AT_ONCE", 7 * 30)
            assert_same_lists(together, model.recommend(users, rerank=rerank))


def test_threads_give_the_lists_that_one_thread_does(saved, habitual, monkeypatch):
    users, workers, compute = list(range(1, 200)), set(), stages.Pipeline._lists

    def recorded(*arguments):
        workers.add(threading.get_ident())
        return compute(*arguments)

    monkeypatch.setattr(stages, "CANDIDATES_AT_ONCE", 7 * 30)
    for model in (recsys.load(saved / "model").model, habitual.model):
        for options in ({}, {"rerank": False}, {"max_per": {"brand": 2}} if model.items.attributes else {"k": 40}):
            alone = recsys.Recommender(model).recommend(users, **options)
            with monkeypatch.context() as patch:
                patch.setattr(stages.Pipeline, "_lists", recorded)
                torch.set_num_threads(4)
                try:  # a fresh pipeline, so that the threads race to fill its cache of the items' parts
                    together = recsys.Recommender(model).recommend(users, **options)
                    assert torch.get_num_threads() == 4
                finally:
                    torch.set_num_threads(1)
            assert_same_lists(alone, together)
    assert len(workers) > 1 and threading.get_ident() not in workers


def test_an_update_refills_a_large_index_until_it_is_outgrown(recommender, shop):
    model = with_index(recommender, "approximate")

    def centres():
        return (index := model.model.index.index.index).quantizer.reconstruct_n(0, index.nlist)

    tuned, clusters, gone = model.model.index.facts, centres(), model.recommend(1).item_id[0]
    model.update(items=shop.items.head(5).assign(item_id=list("abcde")), remove_items=[gone])
    index, listed = model.model.index, model.model.items.in_catalogue
    assert index.facts == replace(tuned, n_items=155) and np.array_equal(centres(), clusters)
    held = index.index.search(index.vectors[:1].numpy(), 200, tuned.n_lists)[0]
    assert sorted(held[held >= 0]) == listed.nonzero().flatten().tolist()
    assert "a" in set(model.similar("P000", k=30).item_id)

    model.update(items=shop.items.head(30).assign(item_id=lambda rows: "new " + rows.item_id))
    assert model.model.index.facts.n_tuned == 185


def test_exact_ties_break_by_item(saved, shop):
    twins = pd.concat([shop.items.head(1)] * 5).assign(item_id=list("edcba"))
    model = recsys.load(saved / "model")
    model.build_index(pd.concat([shop.items, twins]))
    rows = model.recommend(3, only_items=list("edcba"), rerank=False)
    assert rows.score.nunique() == 1
    assert rows.item_id.tolist() == list("abcde")


def test_an_empty_list_never_means_all(recommender):
    assert recommender.recommend([]).empty
    assert recommender.recommend(1, only_items=[]).empty
    assert list(recommender.recommend([])) == ["user_id", "item_id", "rank", "score", "source"]


def test_a_user_who_saw_everything_gets_nothing(recommender, shop):
    assert recommender.recommend(history=shop.items.item_id).empty


def test_a_stranger_gets_popular_items_and_is_marked(recommender, shop):
    rows = recommender.recommend(["nobody", "1"])
    stranger = rows[rows.user_id == "nobody"]
    assert stranger.source.str.endswith("+new_user").all()
    assert not rows[rows.user_id == "1"].source.str.contains("new_user").any()
    counts = shop.events.item_id.value_counts()
    assert counts[stranger.item_id].mean() > 1.5 * counts.mean()


def test_a_visitors_history_steers_the_list(recommender, shop):
    brand = shop.items.set_index("item_id").brand
    for name in ("brand 3", "brand 4"):
        history = brand.index[brand == name][:5]
        rows = recommender.recommend(history=history)
        assert not set(rows.item_id) & set(history)
        assert (brand[rows.item_id] == name).mean() >= 0.5


def test_a_strangers_features_are_used_and_not_stored(recommender):
    before = recommender.recommend("nobody")
    described = recommender.recommend("nobody", features={"interest": "garden", "age": "30"})
    table = pd.DataFrame({"user_id": ["nobody"], "interest": ["garden"], "age": [30]})
    assert not np.allclose(before.score, described.score)
    pd.testing.assert_frame_equal(described, recommender.recommend(table))
    pd.testing.assert_frame_equal(before, recommender.recommend("nobody"))


def test_unknown_items_in_a_request_are_counted(recommender):
    with pytest.warns(recsys.RecsysWarning, match="1 of the 2 items in the history"):
        rows = recommender.recommend(history=["P001", "ghost"])
    pd.testing.assert_frame_equal(rows, recommender.recommend(history=["P001"]))


def test_habits_are_recommended_where_users_repeat(habitual):
    assert (habitual.recommend(range(1, 50)).source == "repeat").mean() > 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 10**9}, "k must be"),
        ({"features": {"intrest": "garden"}}, 'Did you mean "interest"'),
        ({"features": {"age": "old"}}, "not a number"),
        ({"users": [1, 2], "history": ["P001"]}, "one user"),
        ({"users": [1, None]}, "blank"),
    ],
)
def test_bad_requests_are_named(recommender, options, message):
    with pytest.raises(recsys.InputError, match=message):
        recommender.recommend(**options)
