"""`train --effort`."""

from dataclasses import replace

import pytest
from conftest import BRIEF, BRIEF_TOML, TINY, train
from processes import run

import recsys
from recsys.config import TowerConfig, read_config
from recsys.errors import InputError
from recsys.training.effort import EFFORTS


def test_an_effort_chooses_only_what_was_left_open():
    thorough = read_config({"effort": "thorough", "tower": {"layers": 3}})
    assert thorough.tower.width > TowerConfig().width and thorough.tower.layers == 3
    assert read_config({"effort": "thorough", "tower": {"width": 64}}).tower.width == 64
    assert read_config({"effort": "normal"}, thorough).tower == TowerConfig(layers=3)
    with pytest.raises(InputError, match="effort"):
        read_config({"effort": "hard"})


def test_quick_keeps_to_its_budget(shop, recommender, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], tower_events=5000))
    quick = train(shop.events, shop.items, shop.users, TINY, effort="quick")
    assert 0 < 3 * quick.model.record.tower_steps < recommender.model.record.tower_steps
    assert len(quick.recommend(1)) == 10 and quick.verdict


def test_a_folder_does_not_keep_the_effort_but_a_warm_start_does(shop, tmp_path):
    shop.events.head(600).to_parquet(tmp_path / "events.parquet")
    (tmp_path / "brief.toml").write_text(BRIEF_TOML.replace("width = 16, ", ""))
    run("train", "events.parquet", "--effort", "thorough", "--config", "brief.toml", cwd=tmp_path)
    first = recsys.load(tmp_path / "model")
    assert (first.model.config.effort, first.model.index.vectors.shape[1]) == ("thorough", 128)
    with pytest.raises(InputError, match="effort"):
        recsys.train(None, start_from=first, effort="quick")
    run("train", "events.parquet", "--force", cwd=tmp_path)
    config = recsys.load(tmp_path / "model").model.config
    assert (config.effort, config.tower.width, config.tower.history) == ("normal", 64, BRIEF["tower"]["history"])
