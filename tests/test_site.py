"""The built site in a real browser, served on loopback under a sub-path. Run `make book` first."""

import json
import os
import re
import runpy
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]
SITE = ROOT / "_build" / "html"
PAGES = re.findall(r"book/(\w+)", (ROOT / "_toc.yml").read_text())
PHONE = {"width": 390, "height": 800}


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("there is no chromium or google-chrome on PATH")
    if not (SITE / "_static" / "tex-svg-full.js").exists():
        pytest.skip(
            "there is no built site with its own MathJax: run `make book`, with npm on PATH"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def base(browser):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=SITE.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/html/"
        server.shutdown()


@pytest.fixture
def page(browser, base):
    """A phone-sized page. It may ask for nothing beyond the site, and must find it all."""
    page, faults = browser.new_page(viewport=PHONE), []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(base), refuse)
    page.on("response", lambda response: response.status >= 400 and faults.append(response.url))
    yield page
    page.close()
    assert not faults


@pytest.mark.parametrize("name", PAGES)
def test_page(page, base, name):
    assert (SITE / "book" / f"{name}.html").stat().st_size < 3e6
    page.goto(f"{base}book/{name}.html")
    if formulas := page.locator("article .math").count():
        expect(page.locator("article .math:has(mjx-container)")).to_have_count(formulas)
    assert not page.locator("[data-mjx-error], article mjx-container [fill=red]").count()
    assert not page.locator(".stderr, .traceback").count()
    outputs = "".join(page.locator(".cell_output").all_text_contents())
    assert not re.search(r"it/s|s/it|\d%\||\bnan\b|Traceback", outputs)
    assert "$" not in "".join(page.locator("article p").all_inner_texts())
    images = page.locator("article img")
    assert images.evaluate_all("all => all.every(image => image.naturalWidth > 0 && image.alt)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    for link in set(page.locator("a[href]").evaluate_all("all => all.map(a => a.href)")):
        if link.startswith(base.removesuffix("html/")):
            parts = urlsplit(link)
            target = SITE.parent / unquote(parts.path).lstrip("/")
            assert link.startswith(base) and target.is_file(), link
            assert not parts.fragment or f'id="{parts.fragment}"' in target.read_text("utf-8"), link

    for slider in page.locator(".ca-slider").all():
        control, picture = slider.locator("input"), slider.locator("img:visible")
        control.press("Home")
        first = picture.get_attribute("src")
        control.press("ArrowRight")
        second = picture.get_attribute("src")
        control.click(position={"x": control.bounding_box()["width"] - 3, "y": 8})
        assert len({first, second, picture.get_attribute("src")}) == 3
        assert page.url.endswith(f"{name}.html")


def test_there_are_live_figures(browser):
    pages = [(SITE / "book" / f"{name}.html").read_text("utf-8") for name in PAGES]
    counts = [text.count('<div class="ca-slider">') for text in pages]
    assert counts[0] and sum(counts) >= 6


def test_search(page, base):
    page.goto(f"{base}search.html?q=critical+radius")
    expect(page.locator("#search-results a[href*=stopping]").first).to_be_visible()


def test_sidebar_opens(page, base):
    page.goto(f"{base}book/setup.html")
    link = page.locator(".bd-sidebar-primary a[href='spectra.html']")
    expect(link).not_to_be_in_viewport()
    page.locator(".primary-toggle:visible").first.click()
    expect(link).to_be_in_viewport()


@pytest.fixture
def publish():
    return runpy.run_path(str(ROOT / "tools" / "publish.py"))


def test_colab_button_needs_a_known_repository(browser, publish):
    text, name = (SITE / "book" / "rates.html").read_text("utf-8"), publish["repository"]()
    expected = [f"/github/{name}/blob/notebooks/book/rates.ipynb"] if name else []
    assert re.findall(r'href="https://colab\.research\.google\.com([^"]*)"', text) == expected


def test_published_notebooks_know_their_repository(publish, tmp_path):
    publish["write_notebooks"](tmp_path, "Owner/project")
    assert sorted(os.listdir(tmp_path / "book")) == sorted(
        f.name for f in ROOT.glob("book/*.ipynb")
    )
    for file in (tmp_path / "book").iterdir():
        text = "\n".join(cell["source"] for cell in json.loads(file.read_text())["cells"])
        assert 'REPOSITORY = "https://github.com/Owner/project"' in text
        assert not re.search(r"\.(ipynb|md)\)", text)
    assert (
        "(https://owner.github.io/project/book/" in (tmp_path / "book" / "rates.ipynb").read_text()
    )
