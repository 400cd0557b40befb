"""Delta and Iceberg tables give their current rows, and are never read as loose files."""

import shutil
import sys

import pyarrow as pa
import pytest
from test_data import read
from test_exports import happened

import recsys

EVENTS = pa.table({"user_id": ["a", "a", "gone"], "item_id": ["x", "y", "x"], "timestamp": [1717200000] * 3})


def delta(folder):
    deltalake = pytest.importorskip("deltalake")
    for _ in range(2):
        deltalake.write_deltalake(folder / "events", EVENTS, mode="overwrite", partition_by="item_id")
    deltalake.DeltaTable(folder / "events").delete("user_id = 'gone'")
    return folder / "events", folder / "events" / "item_id=x"


def iceberg(folder):
    catalogues = pytest.importorskip("pyiceberg.catalog.sql")
    with catalogues.SqlCatalog("shop", uri="sqlite:///:memory:", warehouse=folder.as_uri()) as catalogue:
        catalogue.create_namespace("shop")
        (table := catalogue.create_table("shop.events", EVENTS.schema)).append(EVENTS)
        table.delete("user_id = 'gone'")
    return folder / "shop" / "events", folder / "shop" / "events" / "data"


@pytest.mark.parametrize(("write", "library"), [(delta, "deltalake"), (iceberg, "pyiceberg.table")])
def test_deleted_rows_stay_deleted(tmp_path, monkeypatch, write, library):
    table, part = write(tmp_path / "lake")
    assert happened(read(table)) == ["a conversion x", "a conversion y"]
    for place in (part, table.parent, shutil.make_archive(tmp_path / "copy", "zip", table)):
        with pytest.raises(recsys.InputError, match="deleted rows"):
            read(place)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(recsys.InputError, match=rf'pip install "\.\[{write.__name__}\]"'):
        read(table)


def test_of_two_iceberg_commits_neither_is_guessed(tmp_path):
    table, _ = iceberg(tmp_path)
    *_, earlier, latest = sorted(table.glob("metadata/*.metadata.json"))
    shutil.copy(earlier, latest.with_name(f"{latest.name[:5]}-lost.metadata.json"))
    with pytest.raises(recsys.InputError, match="no one latest state"):
        read(table)
    assert len(read(latest).log) == 2 and len(read(earlier).log) == 3
