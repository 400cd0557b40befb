"""Seeded noise into each parser that we wrote. It may be refused, but only with a message."""

import hashlib
import json
import os
import random
import shutil
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from serving import serving
from test_data import read

import recsys
from recsys.bundle.folder import POINTER
from recsys.config import Config, read_config
from recsys.index.faiss_index import open_index

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
pytestmark = [
    pytest.mark.filterwarnings("ignore::recsys.RecsysWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
PIECES = [
    *"<>=!,;|'\"()[]{}\\/.:-+ \t\n\r\0$%*?é٣\u00a0",
    *(
        " in ",
        " not ",
        " has ",
        "now",
        "-48h",
        "price",
        "brand",
        "released",
        "tags",
        "item_id",
        "nan",
        "inf",
        "NULL",
        "::",
    ),
    *(
        "0",
        "1",
        "12",
        "1,5",
        "1e999",
        "9" * 30,
        "2024-05-31",
        "31/12/99",
        "0000-00-00",
        " 25:61",
        "Jan",
        "a@b.c",
        "[1.0, 2.0]",
    ),
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**70,
    10**9,
    1e308,
    float("nan"),
    "",
    "x",
    "../x",
    [],
    [[]],
    [1],
    ["a"],
    {},
    {"a": 1},
]


def noise(dice, most=6):
    return "".join(dice.choices(PIECES, k=dice.randint(0, most)))


def mutated(dice, value):
    """With one value somewhere inside it replaced, dropped or renamed."""
    if not isinstance(value, dict | list | tuple) or not value or dice.random() < 0.03:
        return dice.choice(ODD_VALUES)
    entries = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    key, draw = dice.choice(list(entries)), dice.random()
    if draw < 0.08:
        entries |= {noise(dice): entries.pop(key)} if draw < 0.04 else {}
        entries.pop(key, None)
    else:
        entries[key] = mutated(dice, entries[key])
    return entries if isinstance(value, dict) else list(entries.values())


def test_conditions(saved, shop):
    dice, model, accepted = random.Random(0), recsys.load(saved / "model"), 0
    model.update(items=shop.items.assign(released=pd.Timestamp("2024-05-31"), tags="a|b"))
    for _ in range(5 * ROUNDS):
        start = dice.choice(["price", "brand", "released", "tags", "item_id", ""]) + dice.choice(
            ["<", "=", " in ", " has ", ""]
        )
        with suppress(recsys.InputError):
            accepted += model.recommend(1, where=start + noise(dice, 3), rerank=False) is not None
    assert accepted > ROUNDS / 2
    for long in (" " * 19_000 + "x", "price in " + '"' * 19_000, "a" + " not" * 4000, "price<" + "1," * 9000):
        with pytest.raises(recsys.InputError):
            model.recommend(1, where=long)


def test_settings(tmp_path):
    dice, accepted, path = random.Random(0), 0, tmp_path / "recsys.toml"
    clean = 'seed = 1\n[data]\ncolumns = { user_id = "who" }\n[ranker]\ncin = [4, 4]\n[rules]\nwhere = ["a<1"]\n'
    for _ in range(ROUNDS):
        at = dice.randrange(len(clean))
        path.write_text(
            clean[:at] + noise(dice, 2) + clean[at + dice.randint(0, 5) :], dice.choice(["utf-8", "utf-16"])
        )
        for source in (path, mutated(dice, asdict(Config()))):
            with suppress(recsys.InputError):
                accepted += isinstance(read_config(source), Config)
    path.write_text("seed = " + "[" * 5000)
    with pytest.raises(recsys.InputError):
        read_config(path)
    assert accepted > ROUNDS / 20


def test_column_typing():
    dice, kinds = random.Random(0), set()
    for _ in range(ROUNDS):
        usual = dice.choice(["{}", "{},5", "2024-05-{}", "{}/02/99", "a|{}", "some words {}", "[0.5, {}]"])
        share = dice.choice([0.03, 0.9])
        cells = [noise(dice, 3) if dice.random() < share else usual.format(10 + at % 15) for at in range(24)]
        table = pd.DataFrame({"user_id": 1, "item_id": range(24), "odd": cells})
        chosen = {"odd": dice.choice(["number", "date", "list", "text", "vector"])} if dice.random() < 0.3 else {}
        role = dice.choice(["timestamp", "rating", "weight", "event_type", "label", "user_id", "event_id", "context"])
        with suppress(recsys.InputError):
            data = read(table[["user_id", "item_id"]], table[["item_id", "odd"]], item_features=chosen)
            kinds |= {feature.type for feature in data.schema.item_features.features}
            assert data.items.features.weights.isfinite().all()
        with suppress(recsys.InputError):
            assert read(table, columns={role: "odd"}).log.grade.isfinite().all()
    assert kinds == {"number", "date", "category", "list", "text", "vector"}


def test_delimited_files(tmp_path):
    dice, accepted, path = random.Random(0), 0, tmp_path / "events.csv"
    clean = b'Title\nuser_id,item_id,timestamp\n1,"a,b",2024-05-31\n2,c,2024-06-01\n'
    for _ in range(ROUNDS // 2):
        at = dice.randrange(len(clean))
        path.write_bytes(
            clean[:at] + dice.choice([noise(dice).encode(), dice.randbytes(3)]) + clean[at + dice.randint(0, 30) :]
        )
        with suppress(recsys.InputError):
            accepted += len(read(path).log) > 0
    assert accepted > ROUNDS / 50


def test_http_bodies(work):
    dice, accepted = random.Random(0), 0
    rules = {"k": 3, "where": ["price<30"], "max_per": {"brand": 2}, "only_items": ["P001", 2], "exclude_items": ["x"]}
    steering = {"boost": ["price>3:2"], "pin": {"P002": 1, "x": 2}, "value": "price", "diversity": 0.5, "offset": 1}
    bodies = {
        "/recommend": {
            "user_id": 1,
            "history": ["P001"],
            "features": {"age": 3},
            "at": "now",
            "explain": True,
            **rules,
        },
        "/similar": {"item_id": "P001", **rules},
        "/related": {"item_ids": ["P001", "x"], "user_id": 1, "explore": 0.2, **rules, **steering},
        "/rank": {"item_ids": ["P001", "P002", "x"], "history": ["P003"], **steering},
        "/audience": {"item_id": "P001", "k": 3, "seen": "hide"},
        "/items": [{"item_id": "P001", "price": 3, "brand": "x"}, {"item_id": "x", "title": "x"}],
        "/predict": {"pairs": [{"user_id": 1, "item_id": "P001"}, {"user_id": "x", "item_id": 2}], "at": 10**9},
        "/events": [{"user_id": 1, "item_id": "P001", "timestamp": 10**9, "weight": 1, "label": 1, "event_id": 1}] * 2,
    }
    with serving(work) as (client, _):
        for path in dice.choices(list(bodies), k=ROUNDS):
            content = json.dumps(mutated(dice, bodies[path])).replace('"x"', json.dumps(noise(dice)))
            status = client.post(path, content=content, headers={"content-type": "application/json"}).status_code
            assert status in (200, 422), (path, content)
            accepted += status == 200
    assert accepted > ROUNDS / 10 and recsys.load(work / "model").update().events > 0


def test_manifests_with_valid_checksums(saved, tmp_path):
    """A stranger can compute checksums too."""
    dice, folder, accepted = random.Random(0), shutil.copytree(saved / "model", tmp_path / "model"), 0
    pointer, manifest = (json.loads(path.read_text()) for path in (folder / POINTER, *folder.glob("generations/*")))
    arrays = [part for part in manifest["files"] if part.endswith(".npy")]
    for round in range(ROUNDS):
        changed = manifest | {"facts": mutated(dice, manifest["facts"])} if round % 4 else mutated(dice, manifest)
        if round % 5 == 0:  # one array in the place of another
            changed = manifest | {
                "files": manifest["files"] | {dice.choice(arrays): manifest["files"][dice.choice(arrays)]}
            }
        content = json.dumps(changed).encode()
        name = hashlib.sha256(content).hexdigest()[:16]
        (folder / "generations" / f"{name}.json").write_bytes(content)
        pointing = pointer | {"generations": [pointer["generations"][0] | {"id": name}]}
        (folder / POINTER).write_text(json.dumps(mutated(dice, pointing) if round % 11 == 0 else pointing))
        with suppress(recsys.InputError):
            accepted += len(recsys.load(folder).recommend([1, 9999], titles=True)) > 0
    assert 0 < accepted < ROUNDS / 2


@pytest.mark.parametrize("name", ["files", "journal.sqlite", ".recsys-lock"])
def test_a_model_does_not_follow_a_link_out_of_its_folder(work, name):
    if (link := work / "model" / name).exists():
        link.rename(work / "outside")
    link.symlink_to(work / "outside")
    with pytest.raises(recsys.InputError, match=f"{name} is a link"):
        recsys.load(work / "model")


def test_an_index_that_names_another_file_is_refused(tmp_path):
    import faiss

    index, vectors = faiss.index_factory(8, "IVF2,Flat"), np.random.default_rng(0).random((100, 8), np.float32)
    index.train(vectors)
    index.replace_invlists(lists := faiss.OnDiskInvertedLists(2, index.code_size, str(tmp_path / "outside")), False)
    index.add(vectors)
    content = faiss.serialize_index(index)
    assert lists.compute_ntotal() == faiss.deserialize_index(content).ntotal
    with pytest.raises(recsys.InputError, match=r"\.faiss file is damaged"):
        open_index(content)
