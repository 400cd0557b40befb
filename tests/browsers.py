"""Chromium and Firefox, each through its makers' driver."""

import shutil
from contextlib import suppress

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.support.select import Select
from serving import until

SECONDS = 120  # the first explanation starts a process, which imports torch at a low priority
PROGRAMS = {
    "chromium": (["chromium", "chromium-browser", "google-chrome"], "chromedriver"),
    "firefox": (["firefox-esr", "firefox"], "geckodriver"),
}


def start_browser(name):
    browsers, driver = PROGRAMS[name]
    if not (program := next(filter(None, map(shutil.which, browsers)), None)) or not shutil.which(driver):
        pytest.skip(f"needs {browsers[0]} and {driver} on the PATH")
    is_chromium = name == "chromium"
    options = webdriver.ChromeOptions() if is_chromium else webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    for flag in ["--headless", *["--no-sandbox", "--disable-dev-shm-usage"] * is_chromium]:
        options.add_argument(flag)
    service = (webdriver.ChromeService if is_chromium else webdriver.FirefoxService)(shutil.which(driver))
    return (webdriver.Chrome if is_chromium else webdriver.Firefox)(options, service)


class Page:
    """Each step waits for what it needs."""

    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def resize(self, width, height):
        self.browser.browsing_context.set_viewport(
            context=self.browser.current_window_handle, viewport={"width": width, "height": height}
        )

    def all(self, selector, what="textContent"):
        return self.run(f"return [...document.querySelectorAll(arguments[0])].map((node) => node.{what})", selector)

    def find(self, selector, text=None):
        def found():
            with suppress(StaleElementReferenceException):
                nodes = self.browser.find_elements("css selector", selector)
                return next((node for node in nodes if node.is_displayed() and text in (None, node.text)), None)

        return until(found, SECONDS)

    def click(self, selector, text=None):
        self.find(selector, text).click()

    def type(self, selector, text):
        (field := self.find(selector)).clear()
        field.send_keys(text.replace("\n", webdriver.Keys.ENTER))

    def choose(self, selector, value):
        Select(self.find(selector)).select_by_value(value)

    def expect_text(self, selector, words):
        until(lambda: words in " ".join(self.all(selector)), SECONDS)

    def expect_items(self, place, ids):
        until(lambda: self.all(f"#{place} [data-item]", "dataset.item") == list(map(str, ids)), SECONDS)
