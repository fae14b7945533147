"""`shapewise report`, and its page in a real browser. Races are pretended, so the worths are fixed."""

import os
import re
import shutil
from xml.dom import minidom

import pytest
from front_door import EXAMPLES, example, pretended_timings, shapewise

from shapewise.lab import report
from shapewise.lab.bench import Bench
from shapewise.lab.outline import Outline

pytest.importorskip("pygraphviz")
pytestmark = pytest.mark.slow

ODD = r"<img src=x onerror=alert(1)>&lt;\N"
COMMENT = '# </code><script>alert(2)</script> " id="x" --> xmlns='
FUNCTION = f"""
import numpy as np
def f(x, w, named):
    h = np.exp(x @ w + named[{ODD!r}])  {COMMENT}
    return h - h.max(0)
w = np.ones((32, 32), np.float32)
f.example = (w, w, {{{ODD!r}: w[0]}})
"""
QUICK = "--seconds", 0, "--threads", 1, "--budget", 3600
LAPTOP, ZOOMED = (1366, 768), (1093, 614)

IS_IN_VIEW = """
const isInView = element => {
  const own = element.getBoundingClientRect();
  const frame = element.closest(".group, body").getBoundingClientRect();
  return own.width > 0 && own.left >= Math.max(0, frame.left) - 1 && own.top >= Math.max(0, frame.top) - 1
    && own.right <= Math.min(innerWidth, frame.right) + 1
    && own.bottom <= Math.min(innerHeight, frame.bottom) + 1;
};
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const click = element => element.dispatchEvent(new MouseEvent("click", {bubbles: true}));
"""


def pretend(patch, seconds, worth=lambda changed: 1):
    """Each policy takes its `seconds`, and a program that was changed `worth` times as long as before."""

    def race(self, subject, rivals, *_):
        if "changed" in rivals:
            return pretended_timings({"changed": worth(rivals["changed"]), "own": 1})
        return pretended_timings({name: seconds[name] for name in rivals})

    patch.setattr(Bench, "race", race)


def written(folder, subject, *policies, more=()):
    named = [word for policy in policies for word in ("--policy", policy)]
    status, _, err = shapewise("report", subject, *named, *QUICK, *more, "-o", folder / "page.html")
    assert status == 0, err
    return folder / "page.html"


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
    flags += ["disable-component-update"]
    for flag in [*flags, "no-sandbox"] if os.geteuid() == 0 else flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_script_timeout(600)
        yield driver


class Page:
    def __init__(self, browser, file, size=LAPTOP):
        self.browser = browser
        window = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", window)
        browser.get("about:blank")
        browser.get(file.as_uri())
        assert self.run("return performance.getEntriesByType('resource').length") == 0
        assert self.run(
            "return document.body.scrollWidth <= innerWidth && document.body.scrollHeight <= innerHeight"
        )
        assert browser.get_log("browser") == []

    def run(self, script, *arguments):
        return self.browser.execute_script(IS_IN_VIEW + script, *arguments)

    def find(self, selector, within=None):
        return (within or self.browser).find_elements("css selector", selector)

    def texts(self, selector, within=None):
        script = "return all(arguments[0], arguments[1] ?? document).map(each => each.textContent)"
        return [" ".join(text.split()) for text in self.run(script, selector, within)]

    def shows(self, selector):
        return self.run(
            "const found = all(arguments[0]); return found.length && found.every(isInView)", selector
        )

    @property
    def rows(self):
        return self.texts("article:not([hidden])")

    def press(self, *keys):
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.browser).send_keys(*(getattr(Keys, key, key) for key in keys)).perform()
        return self.browser.switch_to.active_element


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Four equal layers, three policies and hundreds of decisions. Two of those matter."""
    folder, ids = tmp_path_factory.mktemp("encoder"), {}
    rule = "('matmul' not in fusion.ops and len(fusion.ops) < 5, 'kernels stay small')"
    (folder / "small.py").write_text(f"fuse = lambda fusion, target: {rule}")

    def trial(alike, *rest, real=report._trial):
        if found := real(alike, *rest):
            ids[frozenset(found.changed.answers)] = alike[0].title
        return found

    def worth(changed):
        title = ids[frozenset(changed.policy.answers)]
        return {"chain of mul, mul, mul, mul, add and 4 more": 1.25, "epilogue of matmul, add": 1.1}.get(
            title, 1
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_trial", trial)
        pretend(patch, {"never": 2e-4, "small": 1.5e-4, "fused": 1e-4}, worth)
        return written(folder, f"{EXAMPLES}/functions.py:tiny_encoder", "never", folder / "small.py", "fused")


@pytest.mark.parametrize("size", [LAPTOP, ZOOMED])
def test_the_first_screen_has_the_winner_the_decisions_that_count_and_every_column(browser, encoder, size):
    page = Page(browser, encoder, size)
    heading = re.sub(r" \[.*?\]", "", page.texts("h1")[0])
    assert (
        heading == "fused is the fastest with 2.00 times the speed of never and 1.50 times the speed of small"
    )
    first, *others = page.texts(".leading button")
    assert "never: declined small: declined fused: fused if changed, fused takes 25% longer" in first
    assert others and all("Fuse matmul, add?" in text and "10% longer" in text for text in others)
    assert page.shows("h1, .leading button, .side, aside")
    assert len({column.rect["y"] for column in page.find(".side, aside")}) == 1
    assert page.run("return all('.picture').every(picture => picture.scrollWidth <= picture.clientWidth)")


@pytest.mark.parametrize("size", [LAPTOP, ZOOMED])
def test_the_ops_of_every_decision_come_into_view_in_every_column(browser, encoder, size):
    page = Page(browser, encoder, size)
    page.find("label")[0].click()
    assert len(page.rows) > 100
    missed = """return all("article").filter(row => {
      click(row);
      const columns = all(".picture").map(picture => all(".op.picked", picture));
      return !columns.every(ops => ops.length && ops.every(isInView));
    }).map(row => row.textContent)"""
    assert page.run(missed) == []
    page.find("input[type=search]")[0].send_keys("no such op")
    page.find(".leading button")[0].click()
    assert page.shows("article.picked") and page.shows(".op.picked")
    assert "tanh" in page.texts(".op.picked", page.find(".side")[2])


def test_equal_layers_are_drawn_once_from_the_top_down_with_the_figures_of_the_table(browser, encoder):
    page = Page(browser, encoder)
    ops = len(page.find(".op", page.find(".side")[0]))
    assert ops > 30 and page.texts(".side > p")[0].startswith(f"{4 * ops} kernels; peak ")
    for side in page.find(".side"):
        assert sum("tanh" in op for op in page.texts(".op", side)) == 1
        rows = zip(*(page.texts(cell, side) for cell in ("td b", "td:nth-child(2)", "td:nth-child(3)")))
        drawn = [text for text in page.texts("svg text", side) if "%" in text]
        listed = {"{}: {}, {}".format(*row): int(row[2][:-1]) for row in rows}
        assert {text for text, share in listed.items() if share > 1} <= set(drawn) <= listed.keys()
    falls = "line.getPointAtLength(0).y < line.getPointAtLength(line.getTotalLength()).y"
    assert page.run(f"return all('.edge path').every(line => {falls})")


def test_a_question_is_one_row_and_rows_are_counted_filtered_and_sorted(browser, encoder):
    page = Page(browser, encoder)
    (gelu,) = [row for row in page.rows if row.startswith("Fuse mul, mul, mul, mul, add and 4 more?")]
    assert gelu == page.rows[0] and "chain, 4 times" in gelu and "smalldeclined kernels stay small" in gelu
    counts = {}
    for label in page.find("label"):
        label.click()
        name, _, count = label.text.rpartition(" ")
        counts[name] = len(page.rows)
        assert counts[name] == int(count) and page.texts(".count span")[0].startswith(f"{count} of ")
    assert counts["all"] > counts["differ"] > counts["matter"] > counts["not measured"] == 0
    page.find("label")[0].click()
    page.find("input[type=search]")[0].send_keys("PLAN attention")
    assert [row[:26] for row in page.rows] == ["Which plan for attention? "]
    page.press("ESCAPE")
    page.find("option")[2].click()
    assert len(page.rows) == counts["all"] and page.rows[0].startswith("Which plan for matmul?")


def test_an_op_an_edge_a_kernel_and_a_row_of_the_table_each_narrow_the_list(browser, encoder):
    page = Page(browser, encoder)
    before, side = page.rows, page.find(".side")[2]
    next(op for op in page.find(".op", side) if "attention" in op.text).click()
    assert page.rows and all("attention" in row for row in page.rows) and page.shows(".op.picked")
    assert len(page.find(".op.picked")) == 3
    of_op = page.rows
    page.press("ESCAPE")
    assert page.rows == before and not page.find(".picked")
    page.find("summary", side)[0].click()
    next(row for row in page.find("tr", side) if "attention" in row.text).click()
    assert page.rows == of_op and page.shows(".op.picked")
    unanswered = """return all(".edge[class*=of-], .figures, .cluster", arguments[0]).filter(part => {
      click(part);
      const count = all("article:not([hidden])").length;
      return count == 0 || count == all("article").length || all(".count button:not([hidden])").length == 0;
    }).map(part => part.outerHTML)"""
    assert len(page.find(".edge", side)) > 40 and page.run(unanswered, side) == []


def test_the_keyboard_reaches_edges_ops_and_decisions_and_zooms(browser, encoder):
    page = Page(browser, encoder)
    assert any("op" in page.press("TAB").get_attribute("class").split() for _ in range(12))
    first, svg = page.press(), page.find("svg")[0]
    assert page.press("DOWN").rect["y"] > first.rect["y"]
    for kind in ("edge", "op"):
        assert any(kind in page.press("DOWN").get_attribute("class").split() for _ in range(12))
        page.press("ENTER")
        assert f"concern this {kind}" in page.texts(".count")[0] and page.shows(".op.picked")
    width = svg.rect["width"]
    page.press("+")
    assert svg.rect["width"] == pytest.approx(1.25 * width, abs=2) and not page.shows(".side:first-child .op")
    page.press("0", "ESCAPE")
    assert page.shows(".side:first-child .op") and not page.find(".picked")
    assert any(page.press("TAB").tag_name == "article" for _ in range(20))
    assert page.press("DOWN", "ENTER") == page.find("article.picked")[0] and page.shows(".op.picked")


def test_a_plan_is_a_decision_whose_worth_is_that_of_the_rivals_plan(browser, tmp_path, monkeypatch):
    pretend(monkeypatch, {"unfused": 2.3e-5, "fused": 1e-5}, lambda changed: len(Outline(changed).steps))
    page = Page(browser, written(tmp_path, example("unaligned_head"), "unfused", "fused"))
    (leading,) = page.find(".leading button")
    assert "Which plan for attention?" in leading.text and "fused takes 200% longer" in leading.text
    leading.click()
    assert [len(page.find(".op.picked", side)) for side in page.find(".side")] == [3, 1]
    assert page.texts(".side > p") == ["3 kernels; peak 139.4 kB", "1 kernel; peak 0 bytes"]


def test_a_tie_names_no_winner_and_helpers_are_counted_apart(browser, tmp_path, monkeypatch):
    pretend(monkeypatch, {"never": 1.001e-3, "fused": 1e-3})
    subject = f"{EXAMPLES}/functions.py:log_partition"
    page = Page(browser, written(tmp_path, subject, "never", "fused", more=("--threads", 2)))
    assert page.texts("h1")[0].startswith("No difference found between fused and never")
    assert "No single decision" in page.texts("header")[0] and not page.find(".leading button")
    side = page.find(".side")[1]
    kernels, helpers = re.match(
        r"(\d+) kernels?(?: and (\d+) helper)?", page.texts(":scope > p", side)[0]
    ).groups(0)
    runs = [int(re.match(r"\d*", line)[0] or 1) for line in page.texts(".figures", side)]
    assert int(kernels) == len(page.find(".cluster", side)) == 1 and sum(runs) == 1 + int(helpers)


def test_kernels_surround_their_ops_and_users_text_stays_text(browser, tmp_path, monkeypatch):
    pretend(monkeypatch, {"never": 2e-5, "mine": 1e-5}, lambda changed: 1.5)
    file = written(tmp_path, "f.py:f", "never", "mine.py")
    page = Page(browser, file)
    never, mine = page.find(".side")
    ops = {op.text.split(":")[0]: op.rect for op in page.find(".op", mine)}

    def is_inside(inner, outer):
        spans = (("x", "width"), ("y", "height"))
        return all(0 <= inner[at] - outer[at] <= outer[size] - inner[size] for at, size in spans)

    (around,) = [box.rect for box in page.find(".cluster", mine) if is_inside(ops["exp"], box.rect)]
    assert is_inside(ops["add"], around) and not is_inside(ops["matmul"], around)
    assert not page.find(".cluster", never) and page.find(".edge path[stroke-dasharray]", mine)
    row = next(row for row in page.rows if row.startswith("Fuse add, exp") and ODD in row)
    assert all(part in row for part in ("f.py:4:", COMMENT, "Worth ")), row
    assert any(ODD in text for text in page.texts("svg text"))
    assert any(
        tip.endswith(COMMENT)
        for tip in page.run("return all('svg a').map(a => a.getAttribute('xlink:title'))")
    )
    assert not page.find("img") and len(page.find("script")) == 1
    assert len([minidom.parseString(svg) for svg in re.findall("(?s)<svg.*?</svg>", file.read_text())]) == 2


def test_a_model_shows_its_layer_once_in_each_phase_and_counts_what_was_left(browser, tmp_path):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    save_folder(tmp_path, random_llama())
    page = Page(
        browser, written(tmp_path, tmp_path, more=("--prompt-tokens", 3, "--new-tokens", 2, "--budget", 0))
    )
    for phase, link, section in zip(
        ("prefill", "decode"), page.find("nav a"), page.find("section"), strict=True
    ):
        link.click()
        assert phase in link.text and [other for other in page.find("section") if other.is_displayed()] == [
            section
        ]
        assert sum("attention" in op for op in page.texts(".op", section)) == 1
        left = [row for row in page.texts("article", section) if "Not measured" in row]
        assert left and page.texts(".left", section)[0].startswith(f"{len(left)} of the {len(left)} ")


def test_a_function_that_only_copies_and_ir_that_is_already_loops_have_pages(browser, tmp_path):
    (tmp_path / "same.py").write_text("def f(x): return x")
    page = Page(browser, written(tmp_path, "same.py:f", more=("--shape", "x=8x8")))
    assert page.texts(".op")[0].startswith("a copy: ") and page.texts(".count span") == ["0 of 0 decisions"]
    (tmp_path / "loops.mlir").write_text(shapewise("opt", example("unaligned_head"), "-p", "sw-pipeline").out)
    page = Page(browser, written(tmp_path, "loops.mlir"))
    assert page.texts("h1")[0].startswith("default takes ") and "attention" in page.texts("svg")[0]


def test_an_interrupted_report_leaves_no_partial_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pretend(monkeypatch, {"default": 1})
    before = set(tmp_path.iterdir())
    for place in ((report.Drawing, "svg"), (os, "fsync")):
        with monkeypatch.context() as patch:
            patch.setattr(*place, interrupt)
            assert shapewise("report", "f.py:f", *QUICK, "-o", "page.html").status == 130
        assert set(tmp_path.iterdir()) == before
