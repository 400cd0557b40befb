"""The commands, as real processes."""

import io
import json
import subprocess
import sys
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest
from conftest import TINY_TOML
from processes import run

import recsys
from recsys.batch.formats import csv_bytes
from recsys.batch.places import open_output
from recsys.cli.train import demo
from recsys.data import synthetic_funnel


def test_help_does_not_import_torch():
    script = "import sys, recsys.cli.main; assert not {'torch', 'pandas', 'faiss', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_from_csv_files_to_a_report(shop, tmp_path):
    late = shop.events.timestamp > shop.events.timestamp.quantile(0.9)
    events = shop.events.rename(columns={"user_id": "who", "item_id": "movieId"})
    events[~late].to_csv(tmp_path / "events.csv", index=False)
    events[late].to_csv(tmp_path / "later.csv", index=False)
    shop.items.assign(title="=\x1b[2J" + shop.items.title).to_csv(tmp_path / "items.csv", index=False)
    (tmp_path / "recsys.toml").write_text(TINY_TOML)
    trained = run(
        "train",
        "events.csv",
        "--items",
        "items.csv",
        "--config",
        "recsys.toml",
        "--column",
        "user_id=who",
        cwd=tmp_path,
    )
    assert not trained.stdout
    assert all(
        words in trained.stderr for words in ("price (number)", "recall@200", "Verdict", "recsys recommend --user")
    )

    table = run("recommend", "--user", "1", cwd=tmp_path).stdout
    assert len(table.splitlines()) == 11 and "title" in table and "\x1b" not in table
    sheet = pd.read_csv(io.StringIO(run("recommend", "--history", "P001,P002", "--format", "csv", cwd=tmp_path).stdout))
    assert sheet.title.str.startswith("'=").all()
    assert "current" in run("info", cwd=tmp_path).stdout
    judged = json.loads(run("evaluate", "later.csv", "--format", "json", "--report", "r.html", cwd=tmp_path).stdout)
    assert f"{judged[0]['ndcg']:.4f}" in (tmp_path / "r.html").read_text()


def test_every_interface_gives_the_same_list(work, recommender):
    wanted = recommender.recommend(7, k=5)
    listed = pd.DataFrame(json.loads(run("recommend", "--user", 7, "-k", 5, "--format", "json", cwd=work).stdout))
    pd.testing.assert_frame_equal(listed[wanted.columns], wanted, check_dtype=False, atol=1e-4)
    readers = {
        "out": pd.read_parquet,
        "out.parquet": pd.read_parquet,
        "out.csv": pd.read_csv,
        "out.jsonl": lambda path: pd.read_json(path, lines=True),
    }
    for name, read in readers.items():
        run("score", "--output", name, "-k", 5, cwd=work)
        rows = read(work / name)
        assert len(rows) == 400 * 5
        pd.testing.assert_frame_equal(
            rows[rows.user_id == 7].reset_index(drop=True), wanted, check_dtype=False, atol=1e-4
        )
        open_output(work / name).check([])  # the next run may replace it


def test_score_takes_users_and_filters_from_files(work):
    (work / "ask.csv").write_text("user_id\n3\nstranger\n3\n")
    (work / "only.csv").write_text("item_id\nP148\nP149\nghost\n")
    done = run("score", "--users", "ask.csv", "--only-items", "only.csv", "--output", "out.parquet", cwd=work)
    rows = pd.read_parquet(work / "out.parquet")
    assert rows.user_id.tolist() == ["3", "3", "stranger", "stranger"] and set(rows.item_id) == {"P148", "P149"}
    assert "1 of the 3 items" in done.stderr and "1 of the users" in done.stderr


def test_similar_predict_explain_and_embeddings(work, recommender):
    near = pd.DataFrame(json.loads(run("similar", "--item", "P003", "--format", "json", cwd=work).stdout))
    assert near.item_id.tolist() == recommender.similar("P003").item_id.tolist()
    (work / "pairs.csv").write_text("user_id,item_id\n2,P001\n1,ghost\n")
    run("predict", "pairs.csv", "--output", "scores.csv", cwd=work)
    assert pd.read_csv(work / "scores.csv").unknown.fillna("").tolist() == ["", "item"]
    for _ in range(2):
        run("predict", "pairs.csv", "--output", "scores", cwd=work)
    assert pd.read_parquet(work / "scores").user_id.tolist() == ["2", "1"] and (work / "scores" / "_SUCCESS").exists()
    change = json.loads(run("update", "--events", "events.parquet", "--format", "json", cwd=work).stdout)[0]
    assert (change["events_added"], change["events_held_already"]) == (0, len(recommender.model.log))
    assert "retrieval_rank" in run("recommend", "--user", 1, "--explain", cwd=work).stdout
    for side in ("items", "users"):
        run("embeddings", side, "--output", f"{side}-vectors.parquet", cwd=work)
    items, users = (pd.read_parquet(work / f"{side}-vectors.parquet") for side in ("items", "users"))
    assert (len(items), len(users), len(users.embedding[0])) == (150, 400, 16)


def test_build_index_says_what_changed(work, shop):
    shop.items.head(140).to_csv(work / "new.csv", index=False)
    assert "0 added, 0 changed, 10 removed" in run("build-index", "--items", "new.csv", cwd=work).stdout
    assert int(recsys.load(work / "model").model.items.in_catalogue.sum()) == 140


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("train absent.csv", 2, "no file absent.csv"),
        ("train items.parquet", 2, "no user_id column"),
        ("train events.parquet --time-limit soon", 2, "like 90s"),
        ("recommend --user 1 --model absent", 2, "recsys train"),
        ("score --output events.parquet", 3, "did not write"),
        ("score --output model/out", 3, "would overwrite"),
        ("score --output .", 3, "would overwrite"),
        ("score --output out --shard 3/2", 2, "from 1 to N"),
        ("score --output out --shard 1/2 --at now", 2, "fixed"),
        ("score --output out --max-age 36h", 3, "over --max-age"),
        ("predict events.parquet --output events.parquet", 3, "would overwrite"),
        ("recommend --user 1 --where prise<3", 2, 'Did you mean "price"'),
        ("recommend --user 1 --max-per brand=two", 2, "whole number"),
        ("rollback", 2, "no earlier version"),
        ("update --remove-items items.parquet", 3, "--force"),
        ("inspect events.parquet --write-config items.parquet", 3, "exists"),
        ("serve --host 0.0.0.0", 3, "RECSYS_API_KEY"),
        ("demo", 3, "real model"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(work, words, code, message):
    def contents():
        return {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}

    before = contents()
    assert message in run(*words.split(), cwd=work, code=code).stderr
    assert contents() == before


def test_the_demo_shows_a_list_and_keeps_off_a_real_model(work, monkeypatch, capsys):
    monkeypatch.setattr(synthetic_funnel, "make_funnel", partial(synthetic_funnel.make_funnel, 60, n_visits=150))
    demo(model=work / "demo")
    printed = capsys.readouterr()
    assert "synthetic" in printed.err and len(printed.out.splitlines()) == 11
    with pytest.raises(recsys.RefusedError, match="real model"):
        demo(model=work / "model")


def test_only_an_id_that_a_spreadsheet_would_run_is_changed_in_csv():
    runs, joins = ["=1+1", "+cmd|x", "-SUM(A1)", "@a!b"], ["-7", "+49 30", "@ann", "a=1", "007"]
    written = csv_bytes(pa.table({"user_id": runs + joins, "item_id": runs + joins}), header=False).decode()
    assert written.splitlines() == [f'"{id}","{id}"' for id in [*(f"'{id}" for id in runs), *joins]]
