"""``report.html`` in Chromium."""

import csv
import shutil

import numpy as np
import pytest
from reports import (
    build_curve,
    build_exhibits,
    build_recommendation,
    build_recommendations,
    build_summary,
    render_report,
)
from runs import get_used_images, open_run
from textures import draw_image, draw_source

from dfisher.report.thumbnails import TOTAL_BYTES, encode_thumbnail

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.slow

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PRINT_WIDTH = 718  # A4 between margins of 1 cm, in CSS pixels
HOSTILE_NAMES = (
    "</script><script>document.title='injected'</script>",
    '"><img src=x id=injected onerror=alert(1)>',
    "<!--<script>",
    "=HYPERLINK(1),'x';\u2028 ü",
    "__proto__",
)
TEN_SOURCES = tuple(f"a_source_with_a_long_name_{index}" for index in range(10))
SUMMARIES = {
    "one source": lambda: build_summary(["a"], learning_curves={"a": build_curve(40, 50, 55)}),
    "three sources": lambda: build_summary(TEN_SOURCES[:3]),
    "four sources": lambda: build_summary(TEN_SOURCES[:4]),
    "ten sources": lambda: build_summary(
        TEN_SOURCES,
        recommendations=build_recommendations(
            dict.fromkeys(TEN_SOURCES, build_recommendation("add", 5, "wrong labels", "leaks")),
            TEN_SOURCES[:5],
            4,
        ),
    ),
    "no test set": lambda: build_summary(has_test_set=False),
    "200 classes": lambda: build_summary(classes=[f"class {index}" for index in range(200)]),
}

# Returns the text of each visible element that passes the right edge of the page.
FIND_CLIPPED = """(selector) => [...document.querySelectorAll(selector)]
    .filter((each) => each.checkVisibility())
    .filter((each) => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
    .map((each) => each.textContent)"""

# Returns the lowest WCAG contrast ratio of any text against the page.
MEASURE_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paper = getComputedStyle(document.documentElement).backgroundColor;
    const getLuminance = (colour) => {
        for (canvas.fillStyle of [paper, colour]) canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
            (value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const colours = new Set([...document.querySelectorAll("body *")]
        .filter((each) => each.checkVisibility() && !each.children.length && each.textContent)
        .map((each) => getComputedStyle(each).color));
    const ratios = [...colours].map((colour) => getLuminance(colour) / getLuminance(paper));
    return [getLuminance(paper), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, a policy violation or an outside request."""
    expect.set_options(timeout=30_000)
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda each: each.url.endswith(".html") or errors.append(each.url))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def open_report(page, tmp_path):
    def open_report(summary, exhibits=None):
        path = tmp_path / "report.html"
        path.write_text(render_report(summary, exhibits or build_exhibits(summary)), "utf-8")
        page.goto(path.as_uri())

    return open_report


def download_decisions(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").press("Enter")
    download.value.save_as(path)
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [(row["image"], row["decision"], row["label"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", SUMMARIES)
def test_layout_suits_phone_dark_mode_and_print(page, open_report, name):
    page.set_viewport_size({"width": 390, "height": 844})
    open_report(SUMMARIES[name]())
    assert page.locator(".headline").bounding_box()["height"] < 600
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not page.evaluate(FIND_CLIPPED, "table:not(.matrix) td, .photo")
    assert not page.locator("img:not([alt]), img.thumbnail[alt='']").count()

    for scheme, is_dark in ("light", False), ("dark", True):
        page.emulate_media(color_scheme=scheme)
        paper_luminance, contrast = page.evaluate(MEASURE_CONTRAST)
        assert (paper_luminance < 0.1) == is_dark
        assert contrast >= 4.5

    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = false)")
    page.set_viewport_size({"width": PRINT_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate(MEASURE_CONTRAST)[0] > 1  # on white, though the screen is dark
    assert not page.evaluate(FIND_CLIPPED, "td, th, .photo")
    expect(page.locator(".class-list tbody").last).to_be_visible()
    assert page.locator(".settings").evaluate("(each) => each.checkVisibility()")
    marker = "(each) => getComputedStyle(each, '::before').borderColor"
    assert page.locator("#issues .source").first.evaluate(marker) == "rgb(0, 114, 178)"


def test_classes_are_paged_sorted_and_filtered(page, open_report):
    open_report(SUMMARIES["200 classes"]())
    section = page.locator("#classes")
    names, status = section.locator(".disclosure:visible"), section.get_by_role("status")
    expect(names).to_have_text([f"class {index}" for index in range(20)])
    section.get_by_role("button", name="Next page").press("Enter")
    expect(status).to_have_text("21–40 of 200 classes")
    section.get_by_role("button", name="AP").press("Enter")
    expect(names.first).to_have_text("class 199")
    section.get_by_role("searchbox").fill("CLASS 15")
    expect(status).to_have_text("1–11 of 11 matching classes")
    names.first.press("Enter")
    # Class 159 has photos 636 to 639.
    caption = section.locator("figcaption:visible").first
    expect(caption).to_contain_text("labelled class 36predicted class 199")
    expect(caption).to_contain_text("image-636.jpg")


def test_issues_are_paged_with_their_totals(page, open_report):
    open_report(build_summary())
    section = page.locator("#leaks")
    status = section.get_by_role("status")
    expect(status).to_have_text("1–6 of 1,234 pairs; the first 40 are here")
    for _ in range(6):
        section.get_by_role("button", name="Next page").press("Enter")
    expect(status).to_contain_text("37–40 of 1,234")
    expect(section.locator(".photo")).to_have_count(8)
    expect(section.get_by_role("link", name="leaks.csv")).to_have_attribute("href", "leaks.csv")

    section = page.locator("#suspect-labels")
    section.get_by_role("combobox").select_option("b")
    expect(section.get_by_role("status")).to_contain_text("1–14 of 100 images; the first 20")
    expect(section.locator(".source-name")).to_have_text(["b"] * 14)


def test_review_needs_only_the_keyboard(page, open_report, tmp_path):
    summary = build_summary(["a"], ["cat", "dog", "fox"])
    exhibits = build_exhibits(summary, 16, 1)
    paths = [group.photos[0].image for group in exhibits.issues["suspect-labels"].groups]
    open_report(summary, exhibits)
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.locator("#suspect-labels .picture:focus").count():
            break

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    def expect_focus(index):
        expect(page.locator(".photo:focus-within .path")).to_have_text(paths[index])

    press_keys("k", "d", "d", "ArrowLeft", "u", "ArrowRight", "r", "Escape")
    expect_focus(3)
    press_keys("r", "ArrowUp", "Enter")  # from the suggested fox to dog
    expect_focus(4)
    press_keys(*["ArrowRight"] * 9, "Enter")
    expect(page.locator("#viewer .path")).to_be_visible()
    assert page.locator("#viewer .picture").bounding_box()["width"] > 400
    press_keys("d", "Escape")  # The next picture is on the second page.
    expect(page.locator("#suspect-labels .photo:focus-within .path")).to_have_text(paths[14])

    page.reload()
    expect(page.locator("#suspect-labels .mark").nth(3)).to_have_text("relabel as dog")
    assert download_decisions(page, tmp_path / "decisions.csv") == [
        (paths[0], "keep", ""),
        (paths[1], "drop", ""),
        (paths[3], "relabel", "dog"),
        (paths[13], "drop", ""),
    ]


def test_repeated_key_marks_training_images_and_not_their_test_images(page, open_report, tmp_path):
    exhibits = build_exhibits(summary := build_summary())
    open_report(summary, exhibits)
    page.locator("#leaks .picture").first.focus()
    page.keyboard.type("d" * 7)  # into the second page
    expected = [(pair.photos[0].image, "drop", "") for pair in exhibits.issues["leaks"].groups[:7]]
    assert download_decisions(page, tmp_path / "decisions.csv") == expected


def test_hostile_names_stay_text(page, open_report, tmp_path):
    summary = build_summary(classes=HOSTILE_NAMES, notes=HOSTILE_NAMES)
    prefix = "".join(HOSTILE_NAMES[::-1][1:])
    open_report(summary, build_exhibits(summary, prefix=prefix))
    expect(page.locator(".disclosure")).to_have_text(HOSTILE_NAMES)
    page.locator(".picture").first.click()
    assert page.locator("#viewer .path").text_content() == f"{prefix}0.jpg"
    page.locator("#viewer").get_by_role("button", name="Relabel").click()
    assert page.locator("#relabel option").all_text_contents() == list(HOSTILE_NAMES)
    page.locator("#relabel select").select_option(index=3)
    page.locator("#relabel").get_by_role("button", name="Relabel").click()
    page.locator("#viewer").get_by_role("button", name="Close").click()

    expected = [(f"'{prefix}0.jpg", "relabel", f"'{HOSTILE_NAMES[3]}")]
    assert download_decisions(page, tmp_path / "decisions.csv") == expected
    assert page.title() == "dfisher: a, b"
    assert page.locator("script, #injected").count() == 2


def test_rerun_obeys_the_downloaded_decisions(page, tmp_path):
    angles = {"=1+1": 0.0, 'a "b", <c>': 1.0, "-é;x": 2.0}
    source, rng = draw_source(tmp_path / "a", 12, 1, angles), np.random.default_rng(3)
    mislabelled = {
        "relabel": (source / "-é;x" / '"x", \\y.jpg', 0.0),
        "drop": (source / "=1+1" / "=<b>.jpg", 1.0),
        "keep": (source / 'a "b", <c>' / "it's; ü.jpg", 2.0),
    }
    for path, angle in mislabelled.values():
        draw_image(path, angle, rng)
    paths = {decision: str(path) for decision, (path, _) in mislabelled.items()}
    test = draw_source(tmp_path / "test", 3, 2, angles)
    run = open_run(tmp_path / "run", {"study.labels": True}, train={"a": source}, test=test)
    run.evaluate()

    page.goto(url := (tmp_path / "run" / "report.html").as_uri())
    heat_map = page.locator("#classes .heat-map").first
    expect(heat_map).to_be_hidden()
    page.get_by_label("Heat maps").check()
    expect(heat_map).to_be_visible()
    for decision in "keep", "drop", "relabel":
        card = page.locator("#suspect-labels .photo", has_text=mislabelled[decision][0].name)
        card.locator(f"[value={decision}]").click()
    page.locator("#relabel").get_by_role("button", name="Relabel").click()
    expect(page.locator("#review")).to_contain_text("1 to relabel")
    rows = download_decisions(page, tmp_path / "decisions.csv")

    rerun = run.vary({"decisions": tmp_path / "decisions.csv"})
    assert not set(paths.values()) & set(rerun.evaluate().suspect_labels["image"])
    assert get_used_images(run, "a") - get_used_images(rerun, "a") == {paths["drop"]}
    labels = rerun.train()["a"].examples.labels
    counts = dict(zip(labels.classes, labels.counts, strict=True))
    assert (counts["-é;x"], counts['a "b", <c>']) == (12, 13)

    # In a browser without the marks, the next file still repeats the decisions that were obeyed.
    page.evaluate("localStorage.clear()")
    page.goto(url)
    assert sorted(download_decisions(page, tmp_path / "next.csv")) == sorted(rows)


def test_largest_report_is_small_and_opens(page, tmp_path):
    """No run has more pictures or longer tables: 1,000 classes, ten sources and full lists."""
    classes = [f"n{index:08}, a class" for index in range(1000)]
    summary = build_summary(TEN_SOURCES, classes)
    exhibits = build_exhibits(
        summary, 250, 2, "s3://a-bucket/datasets/a-collection/train/n01440764/"
    )
    max_bytes = TOTAL_BYTES // len(list(exhibits.iterate_photos()))
    noise = np.random.default_rng(0).integers(256, size=(288, 288, 3), dtype=np.uint8)
    jpeg = encode_thumbnail(noise, max_bytes)
    assert len(jpeg) <= max_bytes
    path = tmp_path / "report.html"
    path.write_text(render_report(summary, exhibits, jpeg.ljust(max_bytes, b"\0")), "utf-8")
    assert path.stat().st_size < 15e6

    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})  # CPU time
    page.goto(path.as_uri(), timeout=120_000)
    expect(page.locator("#classes [role=status]")).to_have_text("1–20 of 1,000 classes")
    metrics = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
    print(f"{path.stat().st_size:,} bytes, {metrics['TaskDuration']:.2f} s")
