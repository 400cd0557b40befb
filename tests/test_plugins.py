"""A signal group and a source from outside the package: those of the manual's example."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF_TOML, train

import recsys
from recsys.retrieval.sources import Source
from recsys.signals import registry
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register

MANUAL = Path(__file__).parents[1] / "docs" / "architecture.md"
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
NO_PRICE_FEATURE = {"data": {"item_features": {"price": "ignore"}}}


@pytest.fixture(scope="module")
def tables():
    """Users keep to a budget, and some start with item 0 or 1."""
    random = np.random.default_rng(0)
    items = pd.DataFrame({"item_id": range(1500), "price": np.exp(np.linspace(0, 6, 1500))})
    user = np.arange(4000) // 5
    item = (random.uniform(0, 1500, 800)[user] + random.normal(0, 30, len(user))).astype(int).clip(2, 1499)
    item[::5] = np.where(random.random(800) < 0.2, random.integers(2, size=800), item[::5])
    return pd.DataFrame({"user_id": user, "item_id": item}), items


@pytest.fixture
def own_registry(monkeypatch):
    registry.all_registered(Source)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


@pytest.fixture
def plugin(own_registry):
    exec(EXAMPLE, names := {"__name__": __name__})
    return names


def test_a_signal_and_a_source_train_save_load_and_serve(tables, request, tmp_path):
    plain = train(*tables, config=NO_PRICE_FEATURE)
    plain.save(tmp_path / "plain")
    names = request.getfixturevalue("plugin")
    trained = train(*tables, config=NO_PRICE_FEATURE)
    trained.save(tmp_path / "model")
    (manifest,) = (json.loads(path.read_text()) for path in tmp_path.glob("model/generations/*"))
    assert {"budget.gap", "proposed_by.first_purchases"} < set(manifest["facts"]["plan"]["lists"]["blend"])

    model = recsys.load(tmp_path / "model")
    pd.testing.assert_frame_equal(model.recommend(range(50)), trained.recommend(range(50)))
    assert set(model.recommend(history=[700], only_items=[0, 1]).source) == {"first_purchases+new_user"}
    listed = model.recommend(range(50)).sample(frac=1, random_state=0)
    np.testing.assert_allclose(model.predict(listed[["user_id", "item_id"]]).score, listed.score, atol=1e-4)

    # Updates reach both: new events are counted again, and a changed price is seen at once.
    before = model.recommend(history=[1400], only_items=[20]).score[0]
    model.update(items=pd.DataFrame({"item_id": [20, 5000], "price": tables[1].price[1400]}))
    assert model.recommend(history=[1400], only_items=[20]).score[0] > before + 1
    model.update(pd.DataFrame({"user_id": range(1000, 1200), "item_id": 5000}))
    assert model.model.snapshot.statistics[names["FirstPurchases"]].starts[-1] == 200

    # An older model goes on asking for the signals that it knows.
    pd.testing.assert_frame_equal(recsys.load(tmp_path / "plain").recommend(range(50)), plain.recommend(range(50)))


def test_the_command_line_finds_an_installed_plugin_and_names_a_missing_one(tables, tmp_path):
    (tmp_path / "shop_signals.py").write_text(EXAMPLE)
    (package := tmp_path / "shop_signals-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: shop-signals\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[recsys.plugins]\nshop = shop_signals\n")
    (tmp_path / "recsys.toml").write_text(BRIEF_TOML)
    for name, table in zip(("events", "items"), tables, strict=True):
        table.to_parquet(tmp_path / f"{name}.parquet")

    def command(words):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        words = [sys.executable, "-m", "recsys", *words.split()]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    command("train events.parquet --items items.parquet --config recsys.toml")
    assert "first_purchases" in command("recommend --history 700 --where price<1.005")
    with pytest.raises(recsys.InputError, match=r'asks for "budget" among its signals.*\nInstall the package'):
        recsys.load(tmp_path / "model")


def tally(names, **fields):
    """Defines the group "tally" again, as a later version of a plugin would."""

    @register
    @dataclass(frozen=True)
    class Tally(SignalGroup):
        name = "tally"
        __annotations__ = dict.fromkeys(fields, torch.Tensor)

        @classmethod
        def names(cls, schema):
            return SignalNames(pair=names, user=("length",))

        @classmethod
        def count(cls, observed):
            counts = torch.bincount(observed.log.item, minlength=observed.n_items).float()
            return cls(*(counts * scale for scale in fields.values()))

        def pair_signals(self, batch, candidates):
            counts = next(self.leaves())[candidates.rows] / next(iter(fields.values()))
            values = {"root": counts.sqrt(), "odd": counts % 2, "added_later": -counts}
            return {name: values[name] for name in reversed(names)}

        def user_signals(self, batch):
            return {"length": batch.queries.history.lengths}


def test_a_group_may_gain_and_reorder_signals_and_change_its_tables(shop, own_registry, tmp_path):
    tally(("root", "odd"), counts=1)
    model = train(shop.events, shop.items)
    model.save(tmp_path)
    assert model.model.networks.ranker
    wanted = model.recommend(range(50))
    tally(("added_later", "odd", "root"), counts=1)
    pd.testing.assert_frame_equal(recsys.load(tmp_path).recommend(range(50)), wanted)
    tally(("odd", "root"), doubled=2, counts=1)
    pd.testing.assert_frame_equal(recsys.load(tmp_path).recommend(range(50)), wanted)
    tally(("root",), counts=1)
    with pytest.raises(recsys.InputError, match=r'asks for the signal "tally\.odd"'):
        recsys.load(tmp_path)


def test_a_name_is_registered_once(own_registry):
    with pytest.raises(recsys.InputError, match='both register "popularity"'):
        register(type("Mine", (SignalGroup,), {"name": "popularity"}))
