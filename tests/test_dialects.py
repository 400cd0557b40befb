"""Tables in each dialect, encoding and type come back as they were written."""

import csv
import gzip
import io
import json
import zipfile
from datetime import datetime
from decimal import Decimal
from random import Random
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from test_data import read

import recsys
from recsys.config import DataConfig
from recsys.ingest.reading import read_table

PIECES = ["a", "b c", "é", "Ż", ",", ", ", ";", "|", '"', "'", "\\", "\n", "12", "x"]


def rows_of(path, content=None, purpose="items", **settings):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, purpose, DataConfig(**settings)).columns.to_pylist()


def delimited(delimiter, encoding="utf-8", **options):
    def write(rows):
        writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, **options)
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode(encoding)

    return write


def as_spark(rows):
    def field(text):
        return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"')) if set(text) & set(',"\n') else text

    return "".join(",".join(map(field, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)]).encode()


def workbook(rows):
    pd.DataFrame(rows).to_excel(content := io.BytesIO(), index=False)
    return content.getvalue()


def zipped(rows):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/items.csv", delimited(",")(rows))
        archive.writestr("__MACOSX/._items.csv", "junk")
    return content.getvalue()


DIALECTS = {
    "commas.csv": delimited(","),
    "all quoted.csv": delimited(",", quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolons.csv": delimited(";", "utf-8-sig"),
    "tabs.tsv": delimited("\t", "utf-16"),
    "bars.txt": delimited("|"),
    "spark.csv": as_spark,
    "lines.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "old line ends.jsonl": lambda rows: "\r".join(map(json.dumps, rows)).encode(),
    "array.json.gz": lambda rows: gzip.compress(json.dumps(rows, indent=1, ensure_ascii=False).encode()),
    "workbook.xlsx": workbook,
    "archive.zip": zipped,
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.filterwarnings("ignore:The default load_merged_cells")
def test_random_tables_are_read_back_equal(tmp_path, dialect):
    random = Random(0)
    for _ in range(25):
        names = ["item_id", *(f"column {at}" for at in range(random.randint(1, 4)))]
        pieces = random.sample(PIECES, random.randint(2, len(PIECES)))
        rows = [
            {name: f"p{''.join(random.choices(pieces, k=random.randint(0, 5)))}z" for name in names}
            for _ in range(random.choice([2, 5, 40]))
        ]
        if dialect == "spark.csv":  # without a quote, nothing tells it from any other
            rows[-1][names[1]] = 'a "b", c'
        content = DIALECTS[dialect](rows)
        assert rows_of(tmp_path / dialect, content) == rows, content


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ("item_id\ttitle\np0\tsoft, warm, light\np1\tsoft, cool, dark\n", ["soft, warm, light", "soft, cool, dark"]),
        ('item_id;title\np0;"a, b"\np1;c\n', ["a, b", "c"]),
        ('item_id\ttitle\np0\t"Big tin\np1\tcup\np2\tRuler 12"\n', ['"Big tin', "cup", 'Ruler 12"']),
        ('item_id\ttitle\np0\t"Big" tin\np1\tcup\n', ['"Big" tin', "cup"]),
        ('item_id,title\np0,12" pan\np1,"a, b"\np2,c:\\x\n', ['12" pan', "a, b", "c:\\x"]),
        ("item_id,title\n" + "p0,plain\n" * 9000 + 'p1,"a \\"b\\", c"\n', ["plain"] * 9000 + ['a "b", c']),
        ("item_id\ttitle\n" + "p0\tplain\n" * 9000 + 'p1\t"Big" tin\n', ["plain"] * 9000 + ['"Big" tin']),
        ("item_id\ttitle\n" + "p0\tplain\n" * 9000 + 'p1\t"a ""b"""\n', ["plain"] * 9000 + ['a "b"']),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_commas_and_quotes_in_titles(tmp_path, content, titles):
    assert [row["title"] for row in rows_of(tmp_path / "items.txt", content)] == titles


def test_a_setting_names_the_separator(tmp_path):
    rows = rows_of(tmp_path / "items.txt", "item_id~title\np0~a,b\n", separators={"items": "~"})
    assert rows == [{"item_id": "p0", "title": "a,b"}]


@pytest.mark.parametrize(
    ("title", "code_page"),
    [("£1.50", "cp1252"), ("Crème brûlée", "cp1252"), ("Чайник большой", "cp1251"), ("大きな急須とお茶", "cp932")],
)
def test_code_pages_that_the_text_proves(tmp_path, title, code_page):
    content = "item_id,title\n" + "p0,plain\n" * 200 + f"p1,{title}\n"
    assert rows_of(tmp_path / "items.csv", content.encode(code_page))[-1]["title"] == title


@pytest.mark.parametrize(
    ("content", "message", "code_page", "title"),
    [
        ("Łyżka żółta".encode("cp1250"), 'says "Łyżka" in cp1250', "cp1250", "Łyżka żółta"),
        ("thé à la crème".encode()[:-3], "damaged character on line 2", "utf-8", "thé à la cr\ufffd"),
    ],
)
def test_a_doubtful_encoding_is_asked_about(tmp_path, content, message, code_page, title):
    with pytest.raises(recsys.InputError, match=f"(?s){message}.*code_page"):
        rows_of(tmp_path / "items.csv", b"item_id,title\np0," + content + b"\n")
    assert rows_of(tmp_path / "items.csv", code_page=code_page)[0]["title"] == title


def test_json_keeps_long_ids_and_takes_a_field_that_changes_its_type(tmp_path):
    rows = [
        {
            "item_id": 2**63 + 1,
            "note": 1,
            "day": "01-02-2024",
            "about": {"key": "A7B6C1D2-0000-4000-8000-00000000000F"},
        },
        {"item_id": 7, "note": {"a": "x"}, "day": None, "about": None},
    ]
    assert rows_of(tmp_path / "items.jsonl", "\n".join(map(json.dumps, rows))) == [
        {"item_id": 2**63 + 1, "note": "1", "day": "01-02-2024", "about.key": rows[0]["about"]["key"]},
        {"item_id": 7, "note": '{"a":"x"}', "day": None, "about.key": None},
    ]


def test_a_workbooks_number_that_lost_digits_is_no_id(tmp_path):
    (path := tmp_path / "events.xlsx").write_bytes(workbook([{"user_id": 1234567890123456789, "item_id": "a"}]))
    with pytest.raises(recsys.InputError, match="lost digits"):
        read(path)
    path.write_bytes(workbook([{"user_id": "1234567890123456789", "item_id": "a", "timestamp": 1717200000 * 10**6}]))
    data = read(path)
    assert data.users.ids.all_text().to_pylist() == ["1234567890123456789"] and data.log.time[0] == 1717200000 * 10**6


ONE, TWO = UUID(int=2**127 + 10), UUID(int=0xFF)


@pytest.mark.parametrize(
    ("ids", "wanted"),
    [
        (pa.array([ONE.bytes, TWO.bytes], pa.uuid()), [str(ONE), str(TWO)]),
        (pa.array([ONE.bytes, TWO.bytes], pa.binary(16)), [str(ONE), str(TWO)]),
        (pa.array([b"a", b"b"]), ["a", "b"]),
        (pa.array(["a", "b"], pa.string_view()), ["a", "b"]),
        (pa.array([Decimal(0), Decimal(10**20)], pa.decimal128(38, 10)), ["0", str(10**20)]),
    ],
    ids=str,
)
def test_rare_parquet_types_as_ids_and_as_other_columns(tmp_path, ids, wanted):
    columns = {"user_id": ids, "item_id": ["x", "y"], "trace": ids, "blob": [b"\xff\x00", b"\xfe"]}
    parquet.write_table(pa.table(columns), tmp_path / "events.parquet")
    assert set(read(tmp_path / "events.parquet").users.ids.all_text().to_pylist()) == set(wanted)


def test_sparks_last_date_stays_in_its_year(tmp_path):
    table = pa.table({"item_id": ["p0"], "valid_to": [last := datetime(9999, 12, 31)]})
    parquet.write_table(table, tmp_path / "items.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert rows_of(tmp_path / "items.parquet")[0]["valid_to"] == last


def test_parts_may_be_empty_or_have_no_suffix(tmp_path):
    parquet.write_table(pa.table({"item_id": ["p0"]}), tmp_path / "000000_0")
    for name, content in {"000001_0": '{"item_id": "p1"}', "000002_0": "item_id\np2\n", "000003_0.csv": ""}.items():
        (tmp_path / name).write_text(content)
    assert rows_of(tmp_path) == [{"item_id": f"p{at}"} for at in range(3)]
