"""The manual's recipe, left alone for a month in which much goes wrong. NIGHT_SEEDS=20 in the environment runs more."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import TINY_TOML

import recsys
from recsys.cli.main import app
from recsys.data.synthetic import make_shop
from recsys.ingest.times import wall_clock

MANUAL = Path(__file__).parents[1].joinpath("docs", "operations.md").read_text()
NIGHTLY = re.findall(r"^recsys (.*)", re.search(r"# nightly.sh(.*?)```", MANUAL, re.DOTALL)[1], re.MULTILINE)
WEEKLY = re.search(r"^0 0 \* \* 0 .* recsys (.*)", MANUAL, re.MULTILINE)[1]
FIRST_NIGHT, N_NIGHTS = pd.Timestamp("2025-04-01"), 30
DAMAGE = {  # to a table, given the one of ten nights before
    "cut": lambda table, _: table.head(len(table) // 3),
    "empty": lambda table, _: table.head(0),
    "stale": lambda _, earlier: earlier,
    "doubled": lambda table, _: pd.concat([table, table]),
    "without its last column": lambda table, _: table.iloc[:, :-1],
}
DECISIONS = ("rule", "removal", "erasure", "rollback")


def succeeds(command):
    """Or else it was refused, with a message."""
    try:
        app(shlex.split(command), standalone_mode=False)
    except (recsys.InputError, recsys.RefusedError):
        return False
    return True


@dataclass
class Operator:
    """What was decided, as the operator remembers it."""

    random: np.random.Generator
    least_price: int = 0
    removed: set = field(default_factory=set)
    erased: dict = field(default_factory=dict)  # when, by user

    def decides(self, decision, lists):
        if decision == "rule":
            self.least_price = int(self.random.integers(5, 15))
            Path("rules.toml").write_text(f"rules.where = ['stock>0', 'price>{self.least_price}']")
            assert succeeds("update --config rules.toml")
        elif decision == "removal":
            self.removed.add(favourite := lists.item_id.mode()[0])
            Path("ids.csv").write_text(f"item_id\n{favourite}\n")
            assert succeeds("update --remove-items ids.csv")
        elif decision == "erasure":
            self.erased[user := self.random.choice(lists.user_id)] = wall_clock()
            Path("ids.csv").write_text(f"user_id\n{user}\n")
            assert succeeds("update --forget-users ids.csv")
        else:  # of last night's update, which came after any decision
            assert succeeds("rollback")


def exports(shop, night):
    now = FIRST_NIGHT + pd.Timedelta(days=night)
    events = shop.events[shop.events.timestamp < now]
    stock = np.random.default_rng(night + 100).integers(0, 8, len(shop.items))
    recent = events[events.timestamp > now - pd.Timedelta(days=4)]
    return {"all_events": events, "recent_events": recent, "items": shop.items.assign(stock=stock)}


@pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("NIGHT_SEEDS", 1))))
def test_every_night_ends_with_good_lists(tmp_path, monkeypatch, seed):
    shop, operator = make_shop(250, 120, 5000, seed), Operator(random := np.random.default_rng(seed))
    clock = SimpleNamespace(time_ns=lambda: (FIRST_NIGHT + pd.Timedelta(days=night, hours=3)).value)
    monkeypatch.setattr("recsys.ingest.times.time", clock)
    monkeypatch.chdir(tmp_path)
    Path("exports").mkdir()
    mishaps = [(name, table) for name in DAMAGE for table in ("recent_events", "items")] + [*DECISIONS] * 2
    plan = dict(zip(random.permutation([night for night in range(2, N_NIGHTS) if night % 7]), mishaps, strict=False))
    plan |= {7 * week: (name, "all_events") for week, name in enumerate(random.permutation([*DAMAGE])[:3], start=2)}
    lists, refusals = None, 0
    for night in range(N_NIGHTS):
        mishap, tables = plan.get(night), exports(shop, night)
        if mishap in DECISIONS:
            operator.decides(mishap, lists)
        elif mishap:
            tables[mishap[1]] = DAMAGE[mishap[0]](tables[mishap[1]], exports(shop, night - 10)[mishap[1]])
        for name, table in tables.items():
            table.to_parquet(f"exports/{name}.parquet")
        if not night:
            shop.users.to_parquet("users.parquet")
            Path("first.toml").write_text(f"{TINY_TOML}rules.where = ['stock>0']\ndata.item_features.stock = 'ignore'")
            assert succeeds(f"{WEEKLY} --users users.parquet --config first.toml")
        elif night % 7 == 0:
            assert succeeds(WEEKLY) == (not mishap or mishap[0] == "doubled"), (night, mishap)
        is_done, last_good = all(map(succeeds, NIGHTLY)), lists
        lists = pd.read_parquet("recommendations")
        if not is_done:
            assert isinstance(mishap, tuple) and mishap[1] != "all_events", (night, mishap)
            pd.testing.assert_frame_equal(lists, last_good)
            refusals += 1
            continue
        allowed = set(tables["items"].query(f"stock > 0 and price > {operator.least_price}").item_id) - operator.removed
        assert set(lists.item_id) <= allowed and set(lists.groupby("user_id").item_id.nunique()) == {10}, (
            night,
            mishap,
        )
        assert lists.user_id.dtype == np.int64 and set(shop.users.user_id) - set(lists.user_id) <= set(operator.erased)
        model, whole = recsys.load("model").model, exports(shop, night)["all_events"]
        assert model.schema.users.features and 0.93 * len(whole) < len(model.log) <= len(whole), (night, mishap)
        for user, time in operator.erased.items():
            theirs = model.log.histories(model.users.ids.rows(pa.array([str(user)])))
            assert (theirs.time > time).all(), (night, user)
    assert 4 <= refusals <= 10
