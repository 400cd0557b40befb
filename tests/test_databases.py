"""Postgres in and out, and Redis out."""

import json
import re
import shutil
from importlib.util import find_spec
from urllib.parse import quote
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest
from databases import IN_AN_ADDRESS, INITDB, PASSWORD, postgres_server, redis_server
from processes import FORKS, run
from serving import until
from test_data import read
from test_exports import happened, passing

import recsys
from recsys.batch.places import open_output
from recsys.ingest.locations import shown


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_CACHE", str(tmp_path / "cache"))
    return {"RECSYS_CACHE": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def postgres():
    if not INITDB or not find_spec("adbc_driver_postgresql"):
        pytest.skip("needs Postgres and the postgres extra")
    with postgres_server() as address:
        yield address


@pytest.fixture(scope="module")
def redis():
    if not shutil.which("redis-server") or not find_spec("redis"):
        pytest.skip("needs Redis and the redis extra")
    with redis_server() as address:
        yield address


def sql(address, *statements):
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(address, autocommit=True) as connection, connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetch_df() if statements[-1].startswith("select") else None


def client(address):
    from redis import Redis

    return Redis.from_url(address, decode_responses=True)


def stored_lists(address, name):
    if address.startswith("postgres"):
        return sql(address, f"select * from {name} order by user_id, rank")
    rows = [
        {"user_id": int(user), "rank": rank, **entry}
        for user, entries in client(address).hgetall(f"{name}:lists").items()
        for rank, entry in enumerate(json.loads(entries), start=1)
    ]
    return pd.DataFrame(rows).sort_values(["user_id", "rank"], ignore_index=True)


def test_tables_and_views_with_the_types_of_postgres(postgres):
    one, name = UUID(int=2**100), 'shop."a ""b""; drop table items; --"'
    sql(
        postgres,
        "create schema shop",
        "create type kind as enum ('purchase', 'dislike')",
        "create table events (user_id uuid, item_id numeric(20), created_at timestamptz, event_type kind, ip inet)",
        f"insert into events values ('{one}', 9007199254740993, now(), 'purchase', '::1')",
        f"insert into events values ('{one}', 0, now(), 'dislike', null)",
        "create table items (item_id bigint, price numeric(8, 2), tags text[], about jsonb, launched date)",
        """insert into items values (9007199254740993, 1.5, '{a,b}', '{"x": 1}', '2024-01-01')""",
        "insert into items values (0, 20, '{b}', null, null)",
        f"create view {name} as select * from events",
    )
    view = quote('shop.a "b"; drop table items; --')
    data = read(f"{postgres}#{view}", f"{postgres}#items")
    assert happened(data) == [f"{one} conversion 9007199254740993", f"{one} rejection 0"]
    assert passing(data, "price<2") == passing(data, "tags has a") == ["9007199254740993"]


@pytest.mark.parametrize("database", ["postgres", "redis"])
def test_items_lists_go_to_a_database_and_no_other_kind_replaces_them(request, database, work, cache):
    place = f"{request.getfixturevalue(database)}#complements"
    assert "1,500 rows" in run("related", "--output", place, cwd=work, environment=cache).stderr
    for command in ("score", "similar"):
        run(command, "--output", place, cwd=work, environment=cache, code=recsys.RefusedError.exit_code)
    address = place.partition("#")[0]
    if database == "postgres":
        assert len(sql(address, "select * from complements where related_to = 'P001'")) == 10
    else:
        assert len(json.loads(client(address).hget("complements:lists", "P001"))) == 10


@pytest.mark.parametrize("database", ["postgres", "redis"])
def test_lists_are_swapped_in_whole_and_lose_the_users_who_are_gone(request, database, work, cache, recommender):
    address = request.getfixturevalue(database)
    done = run("score", "--output", f"{address}#nightly", cwd=work, environment=cache)
    wanted = recommender.recommend(range(1, 401))
    found = stored_lists(address, "nightly")[wanted.columns]
    pd.testing.assert_frame_equal(found.drop(columns="score"), wanted.drop(columns="score"), check_dtype=False)
    assert (found.score - wanted.score).abs().max() < 1e-4
    if database == "postgres":
        sql(address, "create view best as select * from nightly where rank = 1")

    model = recsys.load(work / "model")
    model.update(forget_users=7)
    model.save(work / "model")
    run("score", "--output", f"{address}#nightly", cwd=work, environment=cache)
    assert set(stored_lists(address, "nightly").user_id) == set(range(1, 401)) - {7}
    if database == "postgres":
        assert len(stored_lists(address, "best")) == 399
    else:
        assert {key: client(address).ttl(key) for key in client(address).keys("nightly*")} == {
            "nightly:lists": -1,
            "nightly:record": -1,
        }
    assert not list(work.parent.glob("cache/**/*.parquet"))
    run("score", "--output", f"{address}#nightly", "--where", "price<0", cwd=work, environment=cache, code=3)
    assert len(stored_lists(address, "nightly")) == 3990
    written = done.stderr + "".join(path.read_text("latin-1") for path in work.parent.rglob("*") if path.is_file())
    assert "s3cr" not in written


def some_lists(first, item):
    users = list(range(first, first + 3000))
    return pa.table(
        {"user_id": users, **{name: [value] * 3000 for name, value in ROW.items()}, "item_id": [item] * 3000}
    )


ROW = {"item_id": "", "rank": 1, "score": 0.5, "source": "tower"}


def write_and_hang(place, is_halfway):
    def tables():
        yield some_lists(0, "new")
        is_halfway.set()
        until(lambda: False)

    open_output(place).write_file(tables())


@pytest.mark.parametrize("database", ["postgres", "redis"])
def test_a_writer_that_is_killed_halfway_leaves_the_old_lists_readable(request, database):
    address, is_halfway = request.getfixturevalue(database), FORKS.Event()
    open_output(place := f"{address}#killed").write_file([some_lists(0, "old"), some_lists(3000, "old")])
    (writer := FORKS.Process(target=write_and_hang, args=(place, is_halfway))).start()
    assert is_halfway.wait(60)
    for _ in range(2):  # while it writes, and after its end
        assert stored_lists(address, "killed").item_id.tolist() == ["old"] * 6000
        writer.kill()
        writer.join()
    if database == "redis":
        assert [client(address).ttl(key) > 0 for key in client(address).keys("killed:draft:*")] == [True]
    open_output(place).write_file([some_lists(0, 2**63 - 1)])
    assert stored_lists(address, "killed").item_id.tolist() == [2**63 - 1] * 3000


def test_only_what_recsys_wrote_is_replaced(postgres, redis, work, cache):
    sql(postgres, "create table theirs as select 1 as user_id, 'a' as item_id, 1 as rank, 1 as score, 'x' as source")
    client(redis).hset("theirs:lists", "1", "[]")
    for address in (postgres, redis):
        assert (
            "did not write" in run("score", "--output", f"{address}#theirs", cwd=work, environment=cache, code=3).stderr
        )
    run("predict", "events.parquet", "--output", f"{postgres}#chances", cwd=work, environment=cache)
    run("score", "--output", f"{postgres}#chances", "--force", cwd=work, environment=cache, code=3)
    run("score", "--output", f"{redis}#parts", "--shard", "1/2", cwd=work, environment=cache, code=2)
    assert len(sql(postgres, "select * from theirs")) == 1 and len(sql(postgres, "select * from chances")) > 5000


@pytest.mark.parametrize(("database", "variable"), [("postgres", "PGPASSWORD"), ("redis", "REDISCLI_AUTH")])
def test_a_password_may_come_from_the_environment_and_is_never_shown(request, database, variable, work, cache):
    address = request.getfixturevalue(database)
    bare = address.replace(f":{IN_AN_ADDRESS}", "")
    run("score", "--output", f"{bare}#again", cwd=work, environment=cache | {variable: PASSWORD})
    closed = re.sub(r"(?<=\.1:)\d+", "1", address)
    mistakes = [(address.replace("s3cr", "s3cr1"), 2), (address.replace("%40", "%zz"), 2), (closed, 75)]
    for place, code in mistakes:
        assert "s3cr" not in run("score", "--output", f"{place}#again", cwd=work, environment=cache, code=code).stderr


@pytest.mark.parametrize(
    "address",
    [
        f"postgresql://me:{PASSWORD}@host/db#events",
        "postgresql://host/db?user=me&password=s3cr@t#events",
        "postgresql://me:s3cr?t@host/db?sslmode=require#events",
    ],
)
def test_an_address_is_shown_without_its_password(address):
    assert shown(address) == "postgresql://host/db#events"


def test_a_missing_table_is_the_inputs_fault(postgres):
    for place, message in ((f"{postgres}#Nothing", "letter case"), (postgres, "End it with #TABLE")):
        with pytest.raises(recsys.InputError, match=message):
            read(place)
