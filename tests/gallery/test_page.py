import os
from base64 import b64decode

import pytest
from playwright.sync_api import expect, sync_playwright

from encdb import ingest
from tests.browser import find_chromium, launch_options, serving
from tests.photos import Swatch, photo

expect.set_options(timeout=90_000)  # a first search may compile kernels

SEND_PHOTO = """([kind, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], "query.jpg"));
  const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
  document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def chromium():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH; CHROMIUM may name it")
    with sync_playwright() as playwright:
        yield playwright.chromium


@pytest.fixture(scope="module")
def browser(chromium):
    with chromium.launch(**launch_options()) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, or the page breaks its own security policy or leaves this machine."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "status of 4" in message.text or faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
        yield page
        assert faults == []


@pytest.fixture
def opened(page, gallery):
    page.goto(gallery.one_time_url())
    expect(page.locator(".filled")).to_have_count(9)
    return page


def tile(page, label):
    return page.locator(".tile").filter(has=page.get_by_text(label, exact=True))


def filter_by(page, text):
    page.fill("#filter", text)
    page.press("#filter", "Enter")


@pytest.mark.parametrize(("width", "columns"), [(1280, 6), (390, 2), (320, 2)])
def test_browsing_fits_the_window(page, gallery, width, columns):
    page.set_viewport_size({"width": width, "height": 1200})
    page.goto(gallery.url)
    expect(page.locator(".label")).to_have_text([*(f"{number}.jpg" for number in range(8)), "copy.tif"])
    expect(page.locator(".tile img").first).to_have_js_property("naturalWidth", 160)
    assert len({each.bounding_box()["x"] for each in page.locator(".tile").all()}) == columns
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_token_leaves_the_address_and_survives_a_reload(opened, gallery):
    assert opened.url == gallery.origin + "/"
    opened.reload()
    expect(opened.locator(".filled")).to_have_count(9)


def test_a_filter_given_before_the_first_page_has_loaded_is_kept(page, gallery):
    page.route("**/api/browse", lambda route: None, times=1)  # never answered
    with page.expect_request("**/api/browse"):
        page.goto(gallery.url)
    filter_by(page, "stars=1")
    expect(page.locator(".label")).to_have_text(["1.jpg"])


def test_without_the_token_the_page_says_what_to_do(page, gallery):
    page.goto(gallery.origin)
    expect(page.get_by_role("alert")).to_contain_text("encdb ui")
    expect(page.locator(".tile")).to_have_count(0)


def test_clicking_searches_again_and_back_returns(opened):
    for clicked, nearest in ("3.jpg", "copy.tif"), ("copy.tif", "3.jpg"):
        tile(opened, clicked).locator(".picture").click()
        expect(opened.locator("#heading")).to_have_text(f"Similar to {clicked}")
        expect(opened.locator(".label").first).to_have_text(nearest)
    for heading in "Similar to 3.jpg", "9 photos":
        opened.go_back()
        expect(opened.locator("#heading")).to_have_text(heading)


@pytest.mark.parametrize("way", ["drop", "paste", "choose"])
def test_searching_by_a_photo(opened, way):
    if way == "choose":
        with opened.expect_file_chooser() as chooser:
            opened.get_by_label("Search by photo").click()
        chooser.value.set_files({"name": "query.jpg", "mimeType": "image/jpeg", "buffer": photo(5, (200, 150))})
    else:
        opened.evaluate(SEND_PHOTO, [way, list(photo(5, (200, 150)))])
    expect(opened.locator("#heading")).to_have_text("Similar to query.jpg")
    expect(opened.locator(".label").first).to_have_text("5.jpg")
    expect(opened.locator("#query")).to_have_js_property("naturalWidth", 200)
    filter_by(opened, "stars=1")
    expect(opened.locator(".label")).to_have_text(["1.jpg"])


def test_mistakes_are_explained_and_change_nothing(opened):
    opened.evaluate(SEND_PHOTO, ["drop", list(b"not a photo")])
    expect(opened.get_by_role("alert")).to_contain_text("known image format")
    filter_by(opened, "=3")
    expect(opened.get_by_role("alert")).to_contain_text("not a filter")
    expect(opened.locator(".filled")).to_have_count(9)


def test_filtering(opened):
    filter_by(opened, "stars>5 ALBUM")
    expect(opened.locator(".label")).to_have_text(["6.jpg", "7.jpg"])
    opened.fill("#filter", "")
    tile(opened, "1.jpg").get_by_label("Details").click()
    opened.get_by_role("button", name="New York").click()
    expect(opened.locator(".label")).to_have_text(["0.jpg", "1.jpg", "2.jpg"])


def test_reviewing_downloading_and_deleting_a_duplicate(opened, db):
    opened.get_by_role("button", name="Duplicates").click()
    expect(opened.locator("#heading")).to_have_text("1 group of duplicates")
    tile(opened, "copy.tif").locator(".picture").click()
    expect(opened.locator("#preview")).to_have_js_property("naturalWidth", 320)
    with opened.expect_download() as download:
        opened.get_by_role("button", name="Download original").click()
    assert download.value.suggested_filename == "copy.tiff"
    assert download.value.path().read_bytes() == db.get("copy.tif").image()
    opened.get_by_role("button", name="Delete").click()  # the question is dismissed
    assert "copy.tif" in db
    opened.once("dialog", lambda question: question.accept())
    opened.get_by_role("button", name="Delete").click()
    expect(opened.locator("#heading")).to_have_text("No duplicates")
    assert len(db) == 8


def test_stored_text_stays_text(page, gallery, db):
    text = "<img src=x onerror=alert(1)><script>alert(1)"
    db.insert([f"../../{text}\x1b[2J\udcff"], images=[photo(20)], metadata=[{text: text, "sum": "=1+1"}])
    page.goto(gallery.url)
    tile(page, text + r"\x1b[2J\udcff").get_by_label("Details").click()
    expect(page.locator("dt, dd")).to_have_text([text, text, "sum", "=1+1"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download original").click()
    assert download.value.suggested_filename.removesuffix(".jpg").replace("_", "").isalnum()
    page.locator("#similar").click()
    expect(page.locator("#heading")).to_contain_text(text)
    assert page.locator("body script, [onerror]").count() == 0


def test_nothing_decrypted_reaches_the_browsers_files(chromium, gallery, db, tmp_path):
    db.insert(["planted-name.jpg"], images=[photo(20)], metadata=[{"note": "planted-note"}])
    with chromium.launch_persistent_context(tmp_path / "profile", **launch_options()) as context:
        page = context.new_page()
        page.goto(gallery.url)
        filter_by(page, "note=planted-note")
        expect(page.locator(".filled")).to_have_count(1)
        page.get_by_label("Details").click()
        expect(page.locator("#preview")).to_be_visible()
        shown = [page.locator(each).get_attribute("src").partition(",")[2] for each in (".tile img", "#preview")]
        page.locator("#similar").click()
        expect(page.locator("#heading")).to_contain_text("planted-name")
    kept = b"".join(path.read_bytes() for path in (tmp_path / "profile").rglob("*") if path.is_file())
    assert gallery.origin.encode() in kept  # the history, which shows that these are the files that it wrote
    secrets = [b"planted", "planted".encode("utf-16-le")]
    secrets += [part for each in shown for part in (each[1200:1264].encode(), b64decode(each)[900:964])]
    assert [secret for secret in secrets if secret in kept] == []


def test_ten_thousand_photos_scroll_with_a_bounded_page(page, make_db, data):
    db = make_db(extractor=Swatch())
    ingest.add(db, data / "corel10k", relative_to=data / "corel10k")
    ids, height = sorted(db), "document.documentElement.scrollHeight"
    with serving(db) as gallery:
        page.goto(gallery.url)
        expect(page.locator("#heading")).to_have_text("10,000 photos")
        for share in (0.001, 0.002, 0.3, 0.9, 0.5, 0.499, 1):
            page.evaluate(f"scrollTo(0, {share} * {height})")
            expect(tile(page, ids[int(share * (len(ids) - 1))]).locator("img")).to_be_visible()
            expect(page.locator(".tile:not(.filled)")).to_have_count(0)
            labels = page.locator(".label").all_text_contents()
            assert len(labels) <= 48 and labels == ids[ids.index(labels[0]) :][: len(labels)]
