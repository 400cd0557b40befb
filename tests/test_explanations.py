"""Explanations come from the model, and name what was planted."""

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, train

from recsys.tensors.named import NamedColumns


def test_the_explanation_of_a_companion_names_the_item_that_brings_it():
    """Whoever buys item n under 20 next buys item n + 100. The rest is noise."""
    random = np.random.default_rng(0)
    picks = np.array([random.choice(100, 6, replace=False) for _ in range(900)]).ravel()
    log = pd.DataFrame({"user_id": np.arange(len(picks)) // 6, "item_id": picks})
    log = pd.concat([log, log[log.item_id < 20].assign(item_id=lambda rows: rows.item_id + 100)]).sort_index(
        kind="stable"
    )
    model = train(log, config={"tower": {**TINY["tower"], "max_epochs": 15}})
    for item in range(20):
        others = list(random.choice(range(20, 100), 4, replace=False))
        history = [*others, item] if item % 2 else [*others[:3], item, others[3]]
        rows = model.recommend(history=history, k=120, explain=True).set_index("item_id")
        first = rows.reasons[item + 100][0]
        assert (first["kind"], first["name"]) == ("item", str(item)) and first["effect"] > 0


def test_an_effect_is_what_leaving_the_cause_out_does(recommender):
    history, features = ["P010", "P016", "P022"], {"interest": "garden"}
    only = [f"P{row:03}" for row in range(30, 50)]

    def leads(history, features):
        scores = (
            recommender.recommend(history=history, features=features, only_items=only, k=20).set_index("item_id").score
        )
        return scores - scores.mean()

    rows = recommender.recommend(history=history, features=features, only_items=only, k=20, explain=True)
    without = {item: leads([other for other in history if other != item], features) for item in history}
    without["interest"], whole = leads(history, {}), leads(history, features)
    for item, reasons in zip(rows.item_id, rows.reasons, strict=True):
        assert len(reasons)
        for reason in reasons:
            assert reason["effect"] == pytest.approx(whole[item] - without[reason["name"]][item], abs=1e-3)


def test_the_rank_before_is_the_rank_without_the_ranker(recommender):
    rows, before = (
        recommender.recommend([1, 2, 9999], explain=True),
        recommender.recommend([1, 2, 9999], k=30, rerank=False),
    )
    pd.testing.assert_frame_equal(rows.iloc[:, :5], recommender.recommend([1, 2, 9999]))
    both = rows.merge(before, on=["user_id", "item_id"], suffixes=("", "_before"))
    assert (
        len(both) == 30
        and (both.retrieval_rank == both.rank_before).all()
        and (both.retrieval_rank != both["rank"]).any()
    )


def test_embeddings_give_the_towers_scores(recommender):
    items, users = recommender.item_embeddings(), recommender.user_embeddings([3])
    engine = recommender.engine
    pool = engine.pipeline.retrieve(
        engine.queries(recommender.users.find(3)), engine.request(10, True).eligible
    ).candidates
    scores = np.stack(items.embedding) @ users.embedding[0]
    np.testing.assert_allclose(
        scores[pool.item[0]],
        NamedColumns(engine.pipeline.retriever.blend.names, pool.signals)["tower.score"][0],
        atol=1e-4,
    )
    assert users.user_id.tolist() == [3]
