import os
import re
import shutil

import pandas as pd
import pytest
import torch

import recsys
from recsys.data.synthetic import make_shop

# Tests run side by side, and start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

TINY = {
    "tower": {"width": 16, "layers": 1, "history": 12, "max_epochs": 6},
    "ranker": {"candidates": 30, "dnn": [16, 8], "max_epochs": 4},
}
TINY_TOML = """
tower = {width = 16, layers = 1, history = 12, max_epochs = 6}
ranker = {candidates = 30, dnn = [16, 8], max_epochs = 4}
"""
# Where what is learnt does not matter.
BRIEF = {name: settings | {"max_epochs": 1} for name, settings in TINY.items()}
BRIEF_TOML = re.sub(r"max_epochs = \d+", "max_epochs = 1", TINY_TOML)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def train(events, items=None, users=None, config=None, **options):
    """On the CPU, where the same seed gives the same model."""
    options = {"device": "cpu", "verbose": False} | options
    return recsys.train(events, items, users, config={**TINY, **(config or {})}, **options)


@pytest.fixture
def work(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "work")


@pytest.fixture(scope="session")
def shop():
    return make_shop(n_users=400, n_items=150, n_events=7000)


@pytest.fixture(scope="session")
def saved(shop, tmp_path_factory):
    """A folder with the shop's files and a model of them. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("shop")
    for name in ("events", "items", "users"):
        getattr(shop, name).to_parquet(folder / f"{name}.parquet")
    recommender = train(shop.events, shop.items, shop.users)
    assert recommender.model.networks.ranker, "the tests must exercise both stages"
    recommender.save(folder / "model")
    return folder


@pytest.fixture(scope="session")
def recommender(saved):
    return recsys.load(saved / "model")


@pytest.fixture(scope="session")
def habitual_events(shop):
    """The shop's events, with some of them bought again every few weeks."""
    staples = shop.events.sample(frac=0.25, random_state=0)
    again = pd.concat(
        staples.assign(timestamp=staples.timestamp + pd.Timedelta(days=days)) for days in (15, 31, 44, 60)
    )
    return pd.concat([shop.events, again[again.timestamp < shop.events.timestamp.max()]], ignore_index=True)


@pytest.fixture(scope="session")
def habitual(habitual_events):
    return train(habitual_events)
