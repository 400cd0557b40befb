"""No one id changes the type, or the size, of all the others."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import train
from processes import run

import recsys
from recsys.bundle.journal import Journal
from recsys.data.ids import IdMap
from recsys.ingest.ids import fingerprints, fitting


def text(ids):
    return pa.array(ids, pa.large_string())


@pytest.mark.parametrize("seed", range(4))
def test_ids_of_any_length_keep_their_rows_and_widen_no_other(seed):
    random, known, ids = np.random.default_rng(seed), [], IdMap.empty()
    for count in random.choice([1, 30, 2500], 6):
        lengths = np.where(random.random(count) < 0.003, random.integers(20, 250, count), 1)
        new = sorted(f"{'é' * length}{len(known) + at}" for at, length in enumerate(lengths))
        ids, known = ids.extended(text(new + known[:5])), known + new
        assert ids.all_text().to_pylist() == known and ids.keys.itemsize <= 16
    for count in (3, 1100, len(known)):
        rows = [*random.integers(len(known), size=count), *np.argsort([-len(id) for id in known])[:9]]
        assert ids.rows(text([*(known[row] for row in rows), "x" * 300])).tolist() == [*rows, -1]
    assert ids.kept(torch.arange(1, len(ids), 2)).all_text().to_pylist() == known[1::2]
    assert torch.equal(
        fingerprints(text(known)),
        torch.cat([fingerprints(text(known[at : at + 500])) for at in range(0, len(known), 500)]),
    )


def test_which_ids_are_integers():
    ids = text(["7", "-7", "007", "7.0", "a", str(2**63 - 1), str(2**63), str(2**64)])
    assert fitting("int64", ids).nonzero()[0].tolist() == [0, 1, 5]
    assert fitting("uint64", ids).nonzero()[0].tolist() == [0, 5, 6]


def test_a_guest_leaves_user_id_an_integer_and_a_long_id_takes_little_room(work):
    guests = [{"user_id": "g" * 500}, {"session_id": "s1"}]
    Journal(work / "model").append(
        [ids | {"item_id": "P001", "timestamp": "2025-05-01"} for ids in guests], {"s1": "s1"}
    )
    for _ in ("in the journal", "in the model"):
        assert "Left out 2 guests" in run("score", "--output", "out.parquet", cwd=work).stderr
        rows = pd.read_parquet(work / "out.parquet")
        assert rows.user_id.dtype == np.int64 and len(rows) == 4000
        model = recsys.load(work / "model")
        assert "P001" not in set(model.recommend(["g" * 500, "s1"], k=150).item_id)
        run("update", cwd=work)
    assert len(model.model.users.ids) == 402 and model.model.users.ids.keys.itemsize == 3


def test_a_stray_item_in_the_log_leaves_item_id_an_integer(shop):
    events = shop.events.head(600).assign(item_id=shop.events.item_id.str[1:].astype(int) + 1)
    model = train(events)
    change = model.update(events.tail(2).assign(item_id=["gift card", "900"]))
    rows = model.recommend("nobody", k=500)
    assert change.events_outside_catalogue == 1 and rows.item_id.dtype == np.int64 and 900 in set(rows.item_id)
