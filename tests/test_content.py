"""Vector columns, and text through a sentence model."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import train
from test_data import read

import recsys
from recsys.data.features import Features
from recsys.ingest import text_model
from recsys.signals.content import ContentMatch, content_matches
from recsys.signals.content_regression import PENALTY, Regression


def new_items_match_taste(model, items):
    """The share of first places, among items with no events, that go to the brand of the visitor's history."""
    fresh, old = items.tail(30), items.head(120)
    firsts = [
        model.recommend(history=own.item_id[:5], only_items=fresh.item_id).item_id[0] for _, own in old.groupby("brand")
    ]
    return np.mean(items.set_index("item_id").brand[firsts].to_numpy() == sorted(set(old.brand)))


def test_a_vector_column_places_new_items(shop, tmp_path):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(6, 100))[shop.items.brand.str[-1].astype(int)] + random.normal(5, 0.3, (150, 100))
    items, events = (
        shop.items[["item_id"]].assign(picture=list(vectors.round(3))),
        shop.events[shop.events.item_id < "P120"],
    )
    items.at[0, "picture"] = None
    assert new_items_match_taste(train(events, items), shop.items) == 1
    items.assign(picture=items.picture.map(lambda row: (row is not None and str(row.tolist())) or "")).to_csv(
        tmp_path / "items.csv"
    )
    assert all(
        map(torch.equal, *(read(events, table).items.features.leaves() for table in (items, tmp_path / "items.csv")))
    )
    items.at[1, "picture"] = vectors[1, :7]
    with pytest.raises(recsys.InputError, match="from 7 to 100 numbers"):
        read(events, items)


@pytest.mark.skipif(not find_spec("sentence_transformers"), reason="needs the text extra")
def test_text_is_encoded_once_and_places_new_items(shop, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    # No two titles share a word, but the model knows which words mean the same.
    words = {f"word{row}": row for row in range(150)} | {"?": 150}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    meanings = torch.cat([torch.eye(6).repeat(25, 1), torch.zeros(1, 6)])
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, meanings)], device="cpu").save(str(tmp_path / "sentences"))
    items = shop.items[["item_id"]].assign(title=[f"word{row} other{row}" for row in range(150)])

    monkeypatch.setenv("RECSYS_CACHE", str(tmp_path / "cache"))
    encoded, run = [], text_model._run
    monkeypatch.setattr(text_model, "_run", lambda model, text: encoded.append(len(text)) or run(model, text))
    settings = {"data": {"text_model": str(tmp_path / "sentences")}}
    model = train(shop.events[shop.events.item_id < "P120"], items.head(120), config=settings)
    for _ in range(2):
        model.build_index(items)
    assert encoded == [120, 30] and new_items_match_taste(model, shop.items) == 1

    monkeypatch.setenv("RECSYS_CACHE", str(tmp_path / "another account's"))
    with pytest.raises(recsys.InputError, match="has not used"):
        model.update(items=pd.DataFrame({"item_id": ["x"], "title": ["word1"]}))
    model.configure(settings)
    assert model.update(items=pd.DataFrame({"item_id": ["x"], "title": ["word1"]})).items.added == 1


def test_the_match_of_a_new_item_is_the_ridge_formula(shop):
    model = train(shop.events[shop.events.item_id < "P120"], shop.items)
    pipeline, items = model.engine.pipeline, model.model.items
    design = pipeline.retriever.view.statistics[ContentMatch].design(items.features)
    matrix = (
        torch.zeros(len(items), int(design.tokens.max()) + 1).scatter_add_(1, design.tokens, design.weights).double()
    )
    known, queries = matrix[:120], model.engine.queries(model.users.find([1, 2, 3]))
    profiles = torch.stack(
        [matrix[queries.history.item[queries.history.user == user]].mean(dim=0) for user in range(3)]
    )
    wanted = profiles @ torch.linalg.inv(known.T @ known + PENALTY * torch.eye(known.shape[1])) @ matrix[120:].T
    batch = pipeline.retriever.view.batch(queries, pipeline.clock, torch.zeros(3, 0))
    found = content_matches(batch, torch.arange(120, 150), by=("match",))
    torch.testing.assert_close(found.double(), wanted * 120, atol=1e-3, rtol=1e-3)


def test_rare_tokens_are_fitted_to_what_the_common_ones_leave(monkeypatch):
    monkeypatch.setattr("recsys.signals.content_regression.JOINT_TOKENS", 1)
    brand = torch.arange(4000) % 8 + 1
    design = Features(torch.stack([torch.zeros_like(brand), brand], dim=1), torch.ones(4000, 2))
    weights = Regression.of(design, 9).weights(brand[:, None].float())[:, 0]
    np.testing.assert_allclose(weights[0] + weights[1:], np.arange(1, 9), atol=0.2)
