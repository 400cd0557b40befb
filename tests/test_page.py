"""The page, in a real browser."""

import shutil

import pytest
from conftest import train
from playwright.sync_api import expect, sync_playwright
from serving import serving

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'
PICTURE = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/%3E"
BIG = 2**53 + 1  # no JavaScript number holds these ids
KEY = "a-key-for-this-test"
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)  # the first explanation starts a process, which imports torch


@pytest.fixture(scope="module")
def site(shop, tmp_path_factory):
    def renumbered(table):
        return table.assign(item_id=table.item_id.str[1:].astype(int) * 2 + BIG)

    items = renumbered(shop.items).assign(title=MARKUP + shop.items.title, image_url=[PICTURE, "javascript:ran=1"] * 75)
    model, folder = train(renumbered(shop.events), items, shop.users), tmp_path_factory.mktemp("page")
    model.save(folder / "model")
    with serving(folder, RECSYS_API_KEY=KEY) as (client, _), sync_playwright() as playwright:
        yield model, str(client.base_url), playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(site):
    _, address, browser = site
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.route(
        lambda url: not url.startswith(address), lambda route: (problems.append(route.request.url), route.abort())
    )
    page.goto(address)
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    expect(page.locator("#recommended li")).to_have_count(10)
    yield page
    assert not problems and page.evaluate("window.ran") is None
    page.close()


def expect_list(page, place, rows):
    expect(page.locator(f"#{place} .name")).to_have_text(rows.title.tolist())
    assert [row.get_attribute("data-item") for row in page.locator(f"#{place} li").all()] == list(
        map(str, rows.item_id)
    )


def test_a_users_history_and_list_with_markup_as_text(site, page, shop):
    model = site[0]
    page.fill("#user", "12")
    expect(page.locator("#users option").first).to_have_text("12")
    page.press("#user", "Enter")
    expect_list(page, "recommended", model.recommend(12, titles=True))
    expect(page.locator("#history li")).to_have_count(int((shop.events.user_id == 12).sum()))
    expect(page.locator("#recommended")).to_contain_text(f"Because of {MARKUP}")
    assert not page.locator("main b").count()
    assert {image.get_attribute("src") for image in page.locator("main img").all()} == {PICTURE}
    page.uncheck("#rerank")
    expect_list(page, "recommended", model.recommend(12, rerank=False, titles=True))
    page.fill("#where", "price<20; department!=garden")
    page.select_option("#cap-column", "brand")
    rules = {"where": ["price<20", "department!=garden"], "max_per": {"brand": 2}, "titles": True}
    expect_list(page, "recommended", listed := model.recommend(12, rerank=False, **rules))
    page.locator("#recommended").get_by_text("Similar").first.click()
    expect_list(page, "similar-items", model.similar(listed.item_id[0], **rules))
    page.get_by_text("Close").click()
    page.fill("#where", "<b>prise</b><2")
    page.press("#where", "Enter")
    expect(page.locator("#message.error")).to_contain_text("<b>prise</b>")


def test_building_a_visitor_and_reading_the_verdict_on_a_phone(site, page):
    model, history = site[0], []
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_text("A visitor").click()
    for row in (3, 9):
        page.fill("#search", f" {row:03}")
        page.locator(f"#catalogue li[data-item='{BIG + 2 * row}'] .name").click()
        history.append(BIG + 2 * row)
        expect_list(page, "recommended", model.recommend(history=history, titles=True))
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.get_by_text("Remove").first.click()
    expect_list(page, "recommended", model.recommend(history=history[:1], titles=True))
    page.get_by_role("button", name="The model").click()
    expect(page.locator("#results")).to_contain_text(f"{model.verdict.overall[0].ndcg:.4f}")


def test_the_apis_page_works_offline(site, page):
    page.goto(f"{site[1]}/docs")
    expect(page.get_by_text("/recommend").first).to_be_visible()
