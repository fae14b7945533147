"""`shapewise report`, and its page in a real browser."""

import os
import shutil

import pytest
from front_door import shapewise

from shapewise.lab import report

pytest.importorskip("pygraphviz")
pytestmark = pytest.mark.slow

ODD = r"<img src=x onerror=alert(1)>&lt;\N"
FUNCTION = f"""
import numpy as np
def f(x, w, named):
    h = np.exp(x @ w + named[{ODD!r}])  # </code><script>alert(2)</script>
    return h - h.max(0)
w = np.ones((32, 32), np.float32)
f.example = (w, w, {{{ODD!r}: w[0]}})
"""
QUICK = "--seconds", 0, "--threads", 1, "-o", "page.html"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.py").write_text(FUNCTION)
    (tmp_path / "mine.py").write_text(f"fuse = lambda fusion, target: (fusion.kind == 'chain', {ODD!r})")


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", "window-size=1440,900"]
    for flag in [*flags, "no-sandbox"] if os.geteuid() == 0 else flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def opened(browser, *line):
    status, _, err = shapewise("report", *line, *QUICK)
    assert status == 0, err
    browser.get(f"file://{os.path.abspath('page.html')}")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    return lambda selector, within=browser: within.find_elements("css selector", selector)


def is_inside(inner, outer):
    spans = (("x", "width"), ("y", "height"))
    return all(0 <= inner[at] - outer[at] <= outer[size] - inner[size] for at, size in spans)


def test_two_policies_stand_side_by_side_with_kernels_around_their_ops(browser):
    find = opened(browser, "f.py:f", "--policy", "never", "--policy", "mine.py")
    never, mine = find(".side")
    assert never.rect["y"] == mine.rect["y"] and never.rect["x"] < mine.rect["x"]
    assert "times the speed of never" in mine.text and not find(".cluster", never)
    nodes = {node.text.split()[0]: node for node in find(".node", mine)}
    around = [k for k in find(".cluster", mine) if is_inside(nodes["exp"].rect, k.rect)]
    assert len(around) == 1 and is_inside(nodes["add"].rect, around[0].rect)
    assert not is_inside(nodes["matmul"].rect, around[0].rect)
    assert len({shape.get_attribute("fill") for shape in find(".node path", never)}) > 1

    assert {pill.text for pill in find(".status")} == {"fused", "declined", "illegal"}
    assert find(".edge path[stroke-dasharray]", mine)
    card = next(card for card in find("article") if card.text.startswith("fused") and "exp" in card.text)
    for part in ("f.py:4:", "np.exp(x @ w", "Estimate: fusing", "Worth: "):
        assert part in card.text
    assert "not measured" not in card.text
    card.click()
    for side in (never, mine):
        assert {"add", "exp"} <= {node.text.split()[0] for node in find(".node.picked", side)}
    nodes["matmul"].click()
    assert find("article.picked") and all("matmul" in card.text for card in find("article.picked"))

    # Names and reasons stay text.
    assert ODD in card.text and any(ODD in node.text for node in nodes.values())
    assert not find("img") and len(find("script")) == 1 and browser.get_log("browser") == []


def test_a_model_shows_its_layer_once_in_each_phase(browser, tmp_path):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    save_folder(tmp_path, random_llama())
    find = opened(browser, tmp_path, "--prompt-tokens", 3, "--new-tokens", 2, "--budget", 0)
    assert [title.text.split()[1] for title in find("h2")] == ["prefill", "decode"]
    for section in find("section"):
        layer, main = find("svg", section)
        assert "attention" in layer.text and " x layer" in main.text and "attention" not in main.text
        assert "not measured" in find("article", section)[0].text


def test_an_interrupted_report_leaves_no_partial_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = set(tmp_path.iterdir())
    for place in ((report.Drawing, "svg"), (os, "fsync")):
        with monkeypatch.context() as patch:
            patch.setattr(*place, interrupt)
            assert shapewise("report", "f.py:f", *QUICK, "--budget", 0).status == 130
        assert set(tmp_path.iterdir()) == before
