"""The page, in Chromium, against a real server."""

import re
import shutil
import threading

import numpy as np
import pytest

pytest.importorskip("fastapi", reason="needs the web extra")
pytest.importorskip("playwright")

import av
from made_up_videos import colour_of, write_colour_encoder, write_scenes
from playwright import sync_api as playwright
from serving import serving, until, write_labelled_videos, write_videos

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
expect = playwright.expect
PIXEL_ON_SCREEN = """video => {
    const canvas = new OffscreenCanvas(4, 4).getContext("2d");
    canvas.drawImage(video, 4, 4, 8, 8, 0, 0, 4, 4);
    return [...canvas.getImageData(1, 1, 1, 1).data.slice(0, 3)];
}"""


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(write_colour_encoder(tmp_path_factory.mktemp("colours")))


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    flags = ["--disable-background-networking", "--no-proxy-server", "--mute-audio", "--disable-gpu"]
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=flags) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """Any script error fails the test, and so does a request that leaves the server."""
    faults = []
    with browser.new_context(reduced_motion="reduce") as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda r: re.match(r"(blob:)?http://127.0.0.1:|data:", r.url) or faults.append(r.url))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
    assert not faults


@pytest.fixture
def site(tmp_path, encoder):
    write_videos(tmp_path / "videos")
    with serving(tmp_path, encoder) as client:
        yield str(client.base_url)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def search(page, query):
    page.get_by_label("Describe a moment").fill(query)
    page.keyboard.press("Enter")


def first_result(page):
    return page.get_by_role("region", name="Results").get_by_role("link").first


def wait_until_paused_at(page, seconds):
    video = page.locator("video")
    state = "v => v.paused && !v.seeking && v.readyState > 1 ? v.currentTime : -1"
    until(lambda: abs(video.evaluate(state) - seconds) < 0.1, 60)


def colour_on_screen(page):
    return colour_of(np.array([[page.locator("video").evaluate(PIXEL_ON_SCREEN)]]))


def point_on_timeline(page, share):
    box = page.locator("#track").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def test_search_works_while_indexing_and_has_an_address(page, tmp_path, encoder):
    write_videos(tmp_path / "videos")
    loaded, go_on = threading.Event(), threading.Event()

    def pause_after_one_video(library):
        update = library.update
        library.update = lambda report, stop: update(lambda now: (report(now), now.files_done and go_on.wait()), stop)
        loaded.wait()

    with serving(tmp_path, encoder, prepare=pause_after_one_video, wait=False) as client:
        try:
            page.goto(str(client.base_url))
            expect(page.get_by_role("heading", name="Loading the encoder")).to_be_visible()
            search(page, "red")
            loaded.set()
            expect(page.get_by_text("Indexing 2 of 3")).to_be_visible()
            expect(first_result(page)).to_contain_text(re.compile("day1/cam.mp4.*0:11.0 – 0:14.0"))
            expect(first_result(page).locator("img")).not_to_have_js_property("naturalWidth", 0)
        finally:
            loaded.set()
            go_on.set()
        expect(page.get_by_text("3 videos, 44 s")).to_be_visible()
        button(page, "The index has changed. Search again").click()
        expect(page.get_by_text("from 3 videos")).to_be_visible()
        search(page, "blue")
        expect(first_result(page)).to_contain_text("other.mp4")
        page.reload()
        expect(first_result(page)).to_contain_text("other.mp4")
        page.go_back()
        expect(first_result(page)).to_contain_text("day1/cam.mp4")
        expect(page.get_by_label("Describe a moment")).to_have_value("red")
        search(page, "?!")
        expect(page.get_by_text("has no words")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_a_result_plays_just_its_span_seeks_and_downloads(page, site):
    page.goto(f"{site}/?q=red")
    first_result(page).click()
    wait_until_paused_at(page, 14)
    assert page.locator("video").evaluate("v => v.played.start(0)") == pytest.approx(11, abs=0.1)
    for seconds, colour in [(12.5, "red"), (5, "grey")]:
        page.mouse.click(*point_on_timeline(page, seconds / 20))
        wait_until_paused_at(page, seconds)
        until(lambda colour=colour: colour_on_screen(page) == colour, 10)
    expect(page.locator("#curve")).to_have_attribute("d", re.compile(r"\d"))
    expect(page.get_by_role("link", name="Result 0:11.0 – 0:14.0")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Download clip").click()
    assert download.value.suggested_filename == "red_01_cam_11.0-14.0s.mp4"
    with av.open(str(download.value.path())) as clip:
        assert [colour_of(frame.to_ndarray(format="rgb24")) for frame in clip.decode(video=0)] == ["red"] * 30

    search(page, "green")
    expect(first_result(page)).to_contain_text("day2/cam.avi")
    first_result(page).click()
    expect(page.locator("video")).to_have_js_property("paused", False)
    page.keyboard.press("Space")
    page.mouse.click(*point_on_timeline(page, 2 / 14))
    wait_until_paused_at(page, 2)
    until(lambda: colour_on_screen(page) == "green", 10)
    page.reload()
    expect(page.get_by_role("heading", name="day2/cam.avi")).to_be_visible()


def test_labels_are_accepted_dragged_marked_edited_deleted_and_restored(page, site, tmp_path):
    def rows():
        return (tmp_path / "moments.csv").read_text().splitlines()[1:]

    page.goto(f"{site}/?q=red")
    first_result(page).click()
    button(page, "Save label").click()
    expect(first_result(page).get_by_text("Labelled")).to_be_visible()
    assert rows() == ["day1/cam.mp4,11,14,red"]

    page.get_by_role("link", name="Label 0:11.0 – 0:14.0: red").click()
    expect(button(page, "Update label")).to_be_visible()
    x, y = point_on_timeline(page, 14 / 20)
    page.mouse.move(x + 4, y)
    page.mouse.down()
    page.mouse.move(point_on_timeline(page, 16 / 20)[0] + 4, y, steps=3)
    page.mouse.up()
    page.get_by_role("slider", name="Start of the span").press("Shift+ArrowLeft")
    page.keyboard.press("s")
    expect(page.get_by_text("Label updated.")).to_be_visible()
    assert [float(time) for time in rows()[0].split(",")[1:3]] == pytest.approx([10, 16], abs=0.05)

    for key in ["m", *["ArrowLeft"] * 6, "i", "ArrowRight", "ArrowRight", "o", "s"]:
        page.keyboard.press(key)
    expect(page.get_by_text("Label saved.")).to_be_visible()
    assert rows()[1] == "day1/cam.mp4,4,6,red"

    page.get_by_role("link", name="Labels 2").click()
    button(page, "Edit: red").first.click()
    page.get_by_role("textbox", name="Sentence").fill("nothing yet")
    with open(tmp_path / "moments.csv", "a") as spreadsheet:
        spreadsheet.write("other.mp4,4,10,typed elsewhere\n")
    expect(page.get_by_text("typed elsewhere")).to_be_visible()
    page.keyboard.press("Enter")
    button(page, "Delete: nothing yet").click()
    expect(page.get_by_text("Label deleted.")).to_be_visible()
    assert rows()[1:] == ["other.mp4,4,10,typed elsewhere"]
    page.reload()
    page.get_by_text("Removed (1)").click()
    button(page, "Restore: nothing yet").click()
    expect(page.get_by_text("Label restored.")).to_be_visible()
    assert rows()[1:] == ["other.mp4,4,10,typed elsewhere", "day1/cam.mp4,4,6,nothing yet"]


def test_markup_stays_text_and_faults_are_explained_in_a_narrow_window(page, tmp_path, encoder):
    markup = '<img src=x id="made">' + "w" * 60
    video = write_scenes(tmp_path / "videos" / f"{markup}.mp4", [("grey", 2), ("red", 2)])
    page.set_viewport_size({"width": 340, "height": 640})
    with serving(tmp_path, encoder) as client:
        page.goto(str(client.base_url))
        search(page, markup)
        expect(page.get_by_text("from 1 video")).to_be_visible()
        first_result(page).click()
        button(page, "Save label").click()
        expect(page.get_by_text("Label saved.")).to_be_visible()
        (tmp_path / "moments.csv").chmod(0o444)
        expect(page.get_by_role("alert")).to_contain_text("is read-only")
        for tab in ("Search", "Improve", "Labels"):
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
            page.get_by_role("navigation").get_by_role("link", name=tab).click()
        expect(page.locator("#labels")).to_contain_text(f"{markup}{markup}.mp4")
        assert page.locator("#made").count() == 0 and page.evaluate("document.documentElement.scrollWidth") <= 340
        video.unlink()
        page.get_by_role("link", name="Watch").click()
        expect(page.get_by_text("has gone or changed")).to_be_visible()


def test_a_model_is_trained_compared_chosen_and_kept(page, tmp_path, encoder):
    write_labelled_videos(tmp_path / "videos", labels := tmp_path / "all.csv", 7)
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?view=improve")
        button(page, "Train a model").click()
        expect(page.get_by_text("too few labels to train")).to_be_visible()
        labels.rename(tmp_path / "moments.csv")
        expect(page.get_by_text("14 labels in 7 videos")).to_be_visible()
        button(page, "Train a model").click()
        button(page, "Cancel").click()
        expect(page.get_by_text("Training was cancelled.")).to_be_visible()
        assert not list(tmp_path.glob("moments.csv.caem/model_*"))

        button(page, "Train a model").click()
        expect(page.get_by_role("progressbar", name="Training")).to_be_visible()
        assert client.post("/api/training").status_code == 409 and client.get("/api/search?q=red").is_success
        until(lambda: client.get("/api/status").json()["training"]["state"] != "running", 600)
        expect(page.locator("#training-text")).to_have_text("Model 1 is ready.")
        expect(page.get_by_text("n = 4 labels in 2 held-out videos")).to_be_visible()
        expect(page.get_by_text("too few labels to tell")).to_be_visible()
        expect(page.get_by_role("row", name="mIoU")).to_contain_text(re.compile(r"\d+\.\d.*\d+\.\d"))
        zero_shot = client.get("/api/search?q=red").json()
        page.get_by_role("radio", name="Model 1").check()
        expect(page.get_by_text("Model 1 searches from now on.")).to_be_visible()
        trained = client.get("/api/search?q=red").json()
        assert trained != zero_shot
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?q=red")
        expect(page.get_by_text("from 7 videos · Model 1")).to_be_visible()
        assert client.get("/api/search?q=red").json() == trained
    shutil.rmtree(tmp_path / "moments.csv.caem" / "model_1")
    with serving(tmp_path, encoder) as client:
        assert "chosen model cannot be used" in client.get("/api/status").json()["warnings"][0]
        assert client.get("/api/search?q=red").json() == zero_shot
