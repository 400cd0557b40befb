"""The page, in real browsers."""

import pytest
from browsers import PROGRAMS, Page, start_browser
from conftest import BRIEF, train
from selenium.webdriver import ActionChains
from serving import serving, until

import recsys

MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'
PICTURE = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/%3E"
BIG = 2**53 + 1  # no JavaScript number holds these ids
KEY = "a-key-for-this-test"


@pytest.fixture(scope="module")
def site(shop, tmp_path_factory):
    def renumbered(table):
        return table.assign(item_id=table.item_id.str[1:].astype(int) * 2 + BIG)

    items = renumbered(shop.items).assign(title=MARKUP + shop.items.title, image_url=[PICTURE, "javascript:ran=1"] * 75)
    folder = tmp_path_factory.mktemp("page")
    train(renumbered(shop.events), items, shop.users, BRIEF).save(folder / "model")
    with serving(folder, RECSYS_API_KEY=KEY) as (client, _):
        client.headers["x-api-key"] = KEY
        yield folder / "model", client


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request, site):
    with start_browser(request.param) as browser:
        browser.get(str(site[1].base_url))
        Page(browser).type("#key", f"{KEY}\n")
        Page(browser).find("#shop")
        yield browser


@pytest.fixture
def page(browser, site):
    """It is loaded anew, so it works only if the key was kept."""
    (page := Page(browser)).resize(1200, 3000)
    browser.get("about:blank")
    browser.get(f"{site[1].base_url}/#user=12")
    page.run("onerror = onunhandledrejection = () => (window.failed = true)")
    page.find("#shelf [data-item]")
    yield page
    assert not page.run("return window.ran ?? window.failed")


@pytest.fixture
def model(site):
    return recsys.load(site[0])


def add_rule(page, kind, column, operator=None, value=None):
    page.choose("#rule-kind", kind), page.choose("#rule-column", column)
    if operator:
        page.choose("#rule-operator", operator), page.type("#rule-value", value)
    page.click("#new-rule button")


def test_rules_from_real_columns_are_kept_in_the_address(page, model):
    page.expect_items("shelf", (plain := model.recommend(12)).item_id)
    page.expect_text("#shelf", f"They took {MARKUP}"), page.expect_text("#shelf .facts", "brand: brand ")
    assert not page.all("main b") and set(page.all("main img", "getAttribute('src')")) == {PICTURE}
    page.click("#rules summary")
    add_rule(page, "where", "price", "<", "40")
    add_rule(page, "boost", "brand", "=", "brand 3")
    assert "brand 3" in page.all("#rule-values option", "value")
    add_rule(page, "cap", "brand")
    rules = {"where": "price<40", "boost": "brand=brand 3:2", "max_per": {"brand": 2}}
    page.expect_items("shelf", (listed := model.recommend(12, **rules)).item_id)
    page.expect_text("#shelf", 'by the cap "at most 2 per brand"')
    page.click(f"#shelf [data-item='{listed.item_id[4]}'] button", "Pin")
    page.find("#chips li:nth-child(4)")
    page.expect_items("shelf", model.recommend(12, pin={listed.item_id[4]: 1}, **rules).item_id)
    page.click("#shelf-pages button", "Next")
    page.browser.refresh()
    page.expect_items("shelf", model.recommend(12, pin={listed.item_id[4]: 1}, offset=10, **rules).item_id)
    page.run("history.go(-5)")
    page.expect_items("shelf", plain.item_id)
    page.run("location.hash = new URLSearchParams({ user: 12, where: '<b>prise</b><2' })")
    page.expect_text("#shelf .error", "<b>prise</b>")


def test_a_visitor_on_a_phone_goes_from_a_search_to_a_product_and_a_cart(page, model, shop):
    page.resize(375, 3000)
    page.click("header button", "A visitor")
    first, second = BIG + 2 * 3, BIG + 2 * 9
    page.type("#search", " ".join(reversed(shop.items.title[3].lower().split())))
    page.expect_items("catalogue", [first])
    ActionChains(page.browser).double_click(page.find("#catalogue button", "To history")).perform()
    page.expect_items("added", [first])
    page.expect_items("shelf", model.recommend(history=[first]).item_id)
    assert page.run("return document.documentElement.scrollWidth") <= 375
    assert min(page.all("#shelf .text", "offsetWidth")) > 220

    page.type("#search", str(second))
    page.expect_items("catalogue", [second])
    page.click("#catalogue .name")
    page.expect_items("shelf", (beside := model.related(second, history=[first])).item_id)
    page.expect_items("similar", model.similar(second, 5).item_id)
    page.expect_text("#audience", f"User {model.audience(second).user_id[0]}")
    page.click("#chosen button", "To cart")
    page.expect_text("#chosen", "in the cart")
    ActionChains(page.browser).double_click(page.find("#shelf button", "To cart")).perform()
    page.expect_items("shelf", model.related([second, beside.item_id[0]], history=[first]).item_id)
    page.type("#search", shop.items.title[3].split()[1])
    page.click("[data-shelf=category]")
    matches = shop.items.index[shop.items.title.str.contains(shop.items.title[3].split()[1], case=False)] * 2 + BIG
    page.expect_items("shelf", model.rank(None, matches, history=[first]).item_id[:10])


def test_a_slow_answer_never_stands_beside_another_users_history(page, model):
    page.run(
        """const usual = fetch;
        window.fetch = async (path, options) => {
          if (options.body?.includes('"user_id":"13"')) await new Promise((resolve) => (window.release = resolve));
          return usual(path, options).finally(() => (window.answered = (window.answered ?? 0) + 1));
        }"""
    )
    page.type("#user", "13\n")
    page.find("#history [data-item]")
    assert page.all("#shelf li") == ["Loading…"]
    page.type("#user", "14\n")
    page.expect_items("shelf", wanted := model.recommend(14).item_id)
    page.run("answered = 0; release()")
    until(lambda: page.run("return answered") >= 3)
    page.expect_items("shelf", wanted)


def test_histories_page_and_the_models_tab_follows_an_update(page, site, model, shop):
    folder, client = site
    user, n_events = [*shop.events.user_id.value_counts().items()][page.browser.name == "firefox"]
    client.post("/events", json={"user_id": user, "item_id": BIG, "event_type": "view"}).raise_for_status()
    page.type("#user", f"{user}\n")
    page.expect_text("#history li:first-child", "pending")
    assert page.all("#history-title") == [f"History ({n_events + 1} events)"] and "view ·" in page.all("#history li")[0]
    page.click("#history-pages button", "Next")
    latest = shop.events[shop.events.user_id == user].sort_values("timestamp").item_id[::-1]
    page.expect_items("history", latest.str[1:].astype(int)[9:19] * 2 + BIG)

    page.click("header button", "The model")
    page.expect_text("#window", f"{model.verdict.overall[0].users} users")
    model.update()
    page.expect_text("#health", model.save(folder))
    assert "trained" in page.all("#health td")


def test_the_apis_page_works_offline_and_its_examples_store_nothing(page, site):
    client = site[1]
    page.browser.get(f"{client.base_url}/docs")
    page.expect_text("body", "/recommend")
    described = client.get("/openapi.json").json()
    for route, name in (("/events", "NewEvents"), ("/items", "NewItems")):
        assert client.post(route, json=described["components"]["schemas"][name]["examples"][0]).json()["stored"] == 0
        refusal = described["paths"][route]["post"]["responses"]["422"]["content"]["application/json"]["schema"]["$ref"]
        assert list(described["components"]["schemas"][refusal.split("/")[-1]]["properties"]) == list(
            client.post(route, json=1).json()
        )
