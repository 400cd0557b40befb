"""The usual exports need no flag. Each is made up here, in the columns of its kind."""

import json

import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from test_data import read

from recsys.data import growth
from recsys.data.standing import standing_events
from recsys.ingest.kinds import ACTION_BITS, kind_of
from recsys.ingest.reading import read_table
from recsys.rules.conditions import Condition

START = 1717200000


def happened(data):
    """Each user's events that stand, as "user kind item"."""
    log = standing_events(data.log)
    users, items = data.users.ids.text(log.user).to_pylist(), data.items.ids.text(log.item).to_pylist()
    kinds = [kind_of(code & ACTION_BITS) for code in log.code.tolist()]
    return sorted(map(" ".join, zip(users, kinds, items, strict=True)))


def passing(data, condition):
    rows = (Condition.parse(condition).passes(data, 0) & data.items.in_catalogue).nonzero().flatten()
    return sorted(data.items.ids.text(rows).to_pylist())


def lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def ga4_events():
    def event(at, name, user, *items):
        return {
            "event_date": "20240601",
            "event_timestamp": str((START + at) * 10**6),
            "event_name": name,
            "event_params": [{"key": "article", "value": {"string_value": f"a{at}", "int_value": None}}],
            "user_id": user,
            "user_pseudo_id": "device1",
            "is_active_user": at % 2 == 0,
            "device": {"category": "mobile", "web_info": {"browser": "x"}},
            "ecommerce": {"transaction_id": "t1" if name == "purchase" else "(not set)"},
            "items": [{"item_id": item, "price": 5.5, "quantity": "1", "item_params": []} for item in items],
        }

    return [
        event(0, "view_item_list", None, "a", "b", "c"),
        event(1, "view_item", None, "a"),
        event(2, "login", "u1"),
        event(3, "select_promotion", "u1", "(not set)"),
        event(4, "purchase", "u1", "a", "b"),
    ]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "frame", "parts"])
def test_ga4(tmp_path, form):
    rows, path = ga4_events(), tmp_path / f"events.{form}"
    if form == "jsonl":
        lines(path, rows)
    elif form == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif form == "csv":
        pd.json_normalize(rows).assign(items=[json.dumps(row["items"]) for row in rows]).to_csv(path, index=False)
    elif form == "parts":
        (path := tmp_path / "parts").mkdir()
        for at, row in enumerate(rows):
            lines(path / f"{at}.json", [{name: value for name, value in row.items() if value is not None}])
    data = read(pd.DataFrame(rows) if form == "frame" else path)
    assert happened(data) == ["u1 conversion a", "u1 conversion b", "u1 view a"]
    assert len(data.store.unclicked.log) == 3 and data.log.time.max() == (START + 4) * 10**6


def test_a_dotted_name_reaches_into_a_list_and_into_parameters(tmp_path):
    path = lines(tmp_path / "events.jsonl", ga4_events())
    assert happened(read(path, columns={"item_id": "items.item_id"})) == happened(read(path))
    assert "u1 conversion a4" in happened(read(path, columns={"item_id": "event_params.article"}))


def segment(at, event, **properties):
    when = f"2024-06-01T10:00:{at:02}.000Z"
    common = {"anonymousId": "x", "userId": "u1", "messageId": f"m{at}", "timestamp": when, "sentAt": when}
    return {**common, "type": "track", "event": event, "context": {"ip": "10.0.0.1"}, "properties": properties}


def test_segment(tmp_path):
    rows = [
        segment(0, "Product Viewed", product_id="a", rating=1, position=3),  # the product's own rating
        segment(1, "Product Added", product_id="b", products=[{"product_id": "a"}, {"product_id": "b"}]),
        segment(2, "Order Completed", order_id="o1", products=[{"product_id": name, "quantity": 2} for name in "bc"]),
        segment(3, "Product Reviewed", product_id="d", rating=1),
        segment(4, "Product Reviewed", product_id="e", rating=5),
    ]
    wanted = ["u1 conversion b", "u1 conversion c", "u1 conversion e", "u1 intent b", "u1 rejection d", "u1 view a"]
    for named in ({}, {"item_id": "properties.product_id"}):
        data = read(lines(tmp_path / "events.jsonl", rows), columns=named)
        assert happened(data) == wanted
    later = lines(tmp_path / "later.jsonl", [segment(9, "Order Completed", products=[{"product_id": "z"}])])
    with pytest.warns(match='no column "(rating|properties.quantity)"'):
        events = growth.checked_export(data, read_table(later, "events", data.schema.settings), force=False)
    assert "u1 conversion z" in happened(growth.with_events(data, events, 0))


def test_snowplow(tmp_path):
    action = "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1"
    products = "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1"

    def event(at, **fields):
        times = {f"{name}_tstamp": f"2024-06-01 10:00:0{at}" for name in ("collector", "derived", "etl")}
        return {"event_id": f"e{at}", "user_id": "u1", "domain_userid": "d1", "br_cookies": at % 2, **times, **fields}

    def shopping(at, kind, *items):
        listed = [{"id": item, "price": 3, "quantity": 1} for item in items]
        return event(
            at, event="unstruct", event_name="snowplow_ecommerce_action", **{action: {"type": kind}, products: listed}
        )

    rows = [
        shopping(0, "list_view", "a", "b"),
        shopping(1, "product_view", "a"),
        shopping(2, "transaction", "a"),
        event(3, event="page_ping", event_name="page_ping"),
        event(4, event="transaction_item", event_name="transaction_item", ti_sku="c", ti_orderid="o2", ti_quantity=1),
    ]
    data = read(lines(tmp_path / "events.jsonl", rows))
    assert happened(data) == ["u1 conversion a", "u1 conversion c", "u1 view a"]
    assert data.schema.columns["timestamp"] == "derived_tstamp" and data.schema.columns["session_id"] == "domain_userid"


ORDERS = """\
Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku,Billing Name,Cancelled at
#1,a@shop.example,paid,2024-06-01 10:00:00 -0400,1,Shirt - S,shirt-s,A Buyer,
#1,a@shop.example,,2024-06-01 10:00:00 -0400,2,Mug,mug,,
#2,b@shop.example,refunded,2024-06-02 10:00:00 -0400,1,Shirt - L,shirt-l,B Buyer,
#2,b@shop.example,,2024-06-02 10:00:00 -0400,1,Mug,mug,,
#3,b@shop.example,paid,2024-06-03 10:00:00 -0400,1,Shirt - S,shirt-s,B Buyer,2024-06-04 10:00:00 -0400
#3,b@shop.example,,2024-06-03 10:00:00 -0400,1,Mug,mug,,
"""
PRODUCTS = """\
Handle,Title,Vendor,Tags,Option1 Name,Option1 Value,Variant SKU,Variant Inventory Qty,Variant Price,Image Src,Status
shirt,Game,Acme,"summer, cotton",Size,S,shirt-s,0,20.00,https://shop.example/1.png,active
shirt,,,,,L,shirt-l,4,22.00,,
shirt,,,,,,,,,https://shop.example/2.png,
mug,Mug,Pots,kitchen,Title,Default Title,mug,9,8.00,https://shop.example/3.png,active
hat,Hat,Acme,summer,Size,S,hat-s,1,5.00,,draft
hat,,,,,L,hat-l,1,5.00,,
"""


def test_shopify_orders_and_products(tmp_path):
    (orders := tmp_path / "orders.csv").write_text(ORDERS)
    (products := tmp_path / "products.csv").write_text(PRODUCTS)
    data = read(orders, products)
    assert happened(data) == ["a@shop.example conversion mug", "a@shop.example conversion shirt-s"]
    assert passing(data, "Tags has cotton") == passing(data, "Vendor=Acme") == ["shirt-l", "shirt-s"]
    assert passing(data, "Variant Price>21") == ["shirt-l"]
    assert data.schema.parent_column == "Handle" and data.schema.display == {"title": "Title", "image": "Image Src"}


def test_a_products_variants_are_merged_where_they_share_its_id(tmp_path):
    products = pd.read_csv(pa.BufferReader(PRODUCTS.encode())).assign(**{"Variant SKU": None})
    data = read(pd.DataFrame({"user_id": 1, "item_id": ["shirt", "mug"]}), products)
    assert passing(data, "Option1 Value has L") == passing(data, "Variant Price=20") == ["shirt"]
    assert passing(data, "Variant Inventory Qty=4") == passing(data, "Title=Game") == ["shirt"]


def test_personalize_has_a_rating_only_where_the_type_says_so():
    rows = {"EVENT_TYPE": ["RATING", "RATING", "purchase"], "EVENT_VALUE": [10, 1, 0.5], "ITEM_ID": list("abc")}
    data = read(pd.DataFrame({"USER_ID": "u", "TIMESTAMP": START, **rows}))
    assert happened(data) == ["u conversion a", "u conversion c", "u rejection b"]


def test_amazon_reviews_of_both_editions(tmp_path):
    older = [
        {"overall": stars, "reviewerID": "r", "asin": item, "reviewerName": "A Reader", "unixReviewTime": START}
        | {"reviewTime": "06 1, 2024", "verified": stars > 2, "vote": "2", "style": {"Format:": " Paperback"}}
        for stars, item in ((5.0, "a"), (1.0, "b"))
    ]
    newer = [
        {"rating": stars, "user_id": "r", "asin": f"{item}1", "parent_asin": item, "timestamp": START * 1000}
        | {"title": "Fine", "helpful_vote": int(stars), "verified_purchase": stars > 2, "images": []}
        for stars, item in ((5.0, "a"), (1.0, "b"))
    ]
    products = [{"main_category": "Books", "parent_asin": item, "details": {"Pages": 3, "pages": 4}} for item in "ab"]
    for rows, items in ((older, None), (newer, lines(tmp_path / "meta.jsonl", products))):
        data = read(lines(tmp_path / "reviews.jsonl", rows), items)
        assert happened(data) == ["r conversion a", "r rejection b"] and not data.schema.users.features


def test_recboles_atomic_files(tmp_path):
    (events := tmp_path / "films.inter").write_text(
        f"user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t1\t5\t{START}\n1\t2\t1\t{START}\n"
    )
    (items := tmp_path / "films.item").write_text(
        'item_id:token\tmovie_title:token_seq\tclass:token_seq\n1\t"Tin" Story\tAnimation Comedy\n2\tA Toy\tComedy\n'
    )
    data = read(events, items)
    assert happened(data) == ["1 conversion 1", "1 rejection 2"] and passing(data, "class not in Animation") == ["2"]
    assert data.items.attributes["movie_title"][0].as_py() == '"Tin" Story'


@pytest.mark.parametrize(
    "basket", [[["a", "b"], [], ["c"]], ["a|b", None, "c"], ["a, b", None, "c"], ['["a", "b"]', "[]", '["c"]']]
)
def test_a_list_of_ids_becomes_a_row_each(basket):
    data = read(pd.DataFrame({"user_id": [1, 2, 3], "item_ids": basket}))
    assert happened(data) == ["1 conversion a", "1 conversion b", "3 conversion c"]


def test_a_time_of_day_joins_its_date():
    data = read(pd.DataFrame({"user_id": 1, "item_id": ["a", "b"], "Date": "2024-06-01", "Time": ["0:01", "00:02:30"]}))
    assert torch.equal(data.log.time // 10**6 - START, torch.tensor([60, 150]))


def test_any_orders_status_holds_for_all_its_lines():
    lines = {"order_id": [1, 1, 2, 2], "status": ["refunded", None, "paid", None], "item_id": list("abcd")}
    assert happened(read(pd.DataFrame({"user_id": 1, **lines}))) == ["1 conversion c", "1 conversion d"]


def test_full_width_letters_and_a_sheets_day_numbers_mean_the_same():
    def wide(text):
        return "".join(chr(ord(letter) + 0xFEE0) for letter in text)

    items = pd.DataFrame({"item_id": ["a", "b"], "mood": [wide("Bold"), "Calm"], "added": [45341, 45400]})
    data = read(pd.DataFrame({"user_id": 1, "item_id": ["a"], "event_type": wide("purchase")}), items)
    assert happened(data) == ["1 conversion a"]
    assert passing(data, "mood not in Bold") == passing(data, "added>2024-03-01") == ["b"]
