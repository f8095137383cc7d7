"""Chromium under Playwright, with every console error and outside request recorded."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
TIMEOUT_MS = 180_000  # per Playwright wait; allows for an overloaded CI machine
LAYOUT_CHECK = Path(__file__).with_name("layout_check.js").read_text(encoding="utf-8")


@contextmanager
def launch_chromium():
    api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("there is no chromium on PATH")
    with api.sync_playwright() as playwright:
        api.expect.set_options(timeout=TIMEOUT_MS)
        browser = playwright.chromium.launch(
            executable_path=executable, args=FLAGS, timeout=TIMEOUT_MS
        )
        yield browser
        browser.close()


@contextmanager
def open_monitored_page(browser, width=1280, height=900, **options):
    """A page with `.errors` and `.outside`. Requests beyond loopback are stopped, not sent."""
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.errors, page.outside = [], []

        def is_outside(url):
            parts = urlsplit(url)
            return parts.scheme.startswith("http") and parts.hostname != "127.0.0.1"

        def abort_request(route):
            page.outside.append(route.request.url)
            route.abort()

        context.route(is_outside, abort_request)
        page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        yield page


def show_outputs(page, *outputs):
    """Put notebook outputs on a blank page, and wait until their scripts have run."""
    page.set_content(f"<!doctype html><meta charset=utf-8><body>{''.join(outputs)}")
    page.locator("[data-ready]").nth(len(outputs) - 1).wait_for(state="attached")


def find_layout_problems(page, scope="body", ignore=None):
    """Return a message for each fault of the text under the selector `scope`, as it is rendered.

    The faults: text under 11 px after every transform, SVG labels that overlap or are clipped,
    words broken across lines, content wider than its view, and a horizontal page scroll.
    Shadow roots are searched. Elements that match the selector `ignore` are skipped.
    """
    return page.evaluate(LAYOUT_CHECK, {"scope": scope, "ignore": ignore})


def resize_page(page, width, height=900):
    """Resize the window, and wait until resize observers have run."""
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
