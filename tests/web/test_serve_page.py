"""The page, in Chromium, against a real server."""

import re
import shutil
import threading

import numpy as np
import pytest

pytest.importorskip("fastapi", reason="needs the web extra")
pytest.importorskip("playwright")

import av
from made_up_speech import LECTURE, use_bag_of_words, use_transcriber, write_srt
from made_up_videos import colour_of, write_scenes, write_sound
from playwright import sync_api as playwright
from serving import TOKEN, rescan, serving, until, write_labelled_videos, write_videos

from caem_jax import files
from caem_jax.data.splits import carve
from caem_jax.readers.annotations import Query
from caem_jax.search.index.location import open_index
from caem_jax.search.index.store import FileEntry
from caem_jax.search.index.video_files import stamp_of
from caem_jax.video.decode import FrameReader
from caem_jax.web.training.models import TEST_SHARE

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
expect = playwright.expect
PIXEL_ON_SCREEN = """video => {
    const canvas = new OffscreenCanvas(4, 4).getContext("2d");
    canvas.drawImage(video, 4, 4, 8, 8, 0, 0, 4, 4);
    return [...canvas.getImageData(1, 1, 1, 1).data.slice(0, 3)];
}"""

HEADINGS_ARE_WHOLE = """() => [...document.querySelectorAll("th")].every(({ firstChild: text }) =>
    [...text.data.matchAll(/\\w+/g)].every(({ 0: word, index }) => {
        const range = new Range();
        range.setStart(text, index);
        range.setEnd(text, index + word.length);
        return range.getClientRects().length === 1;
    }))"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    flags = ["--disable-background-networking", "--no-proxy-server", "--mute-audio", "--disable-gpu"]
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=flags) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """Any script error fails the test, and so does a request that leaves the server."""
    faults = []
    with browser.new_context(
        reduced_motion="reduce", extra_http_headers={"Authorization": f"Bearer {TOKEN}"}
    ) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda r: re.match(r"(blob:)?http://127.0.0.1:|data:", r.url) or faults.append(r.url))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
    assert not faults


@pytest.fixture(scope="module")
def server(tmp_path_factory, encoder):
    write_videos((root := tmp_path_factory.mktemp("site")) / "videos")
    with serving(root, encoder) as client:
        yield root, client


@pytest.fixture
def site(server):
    root, client = server
    yield str(client.base_url)
    (root / "moments.csv").unlink(missing_ok=True)
    shutil.rmtree(root / "moments.csv.caem", ignore_errors=True)


@pytest.fixture
def table(server):
    return server[0] / "moments.csv"


def rows(table):
    return table.read_text().splitlines()[1:]


def field(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def expect_message(page, text):
    expect(page.locator("#toast")).to_contain_text(text)


def open_red(page, site):
    page.goto(f"{site}/?q=red")
    first_result(page).click()
    expect(page.locator("video")).to_have_js_property("paused", False)
    page.keyboard.press("Space")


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


@pytest.mark.filterwarnings("ignore:The query")
def test_search_works_while_indexing_and_has_an_address(page, tmp_path, encoder):
    write_videos(tmp_path / "videos")
    (tmp_path / "videos" / "broken.mp4").write_text("no video")
    loaded, go_on = threading.Event(), threading.Event()

    def pause_after_one_video(library):
        update = library.update
        library.update = lambda report, stop, **options: update(
            lambda now: (report(now), now.files_done > 1 and go_on.wait()), stop, **options
        )
        loaded.wait()

    with serving(tmp_path, encoder, prepare=pause_after_one_video, wait=False) as client:
        try:
            page.goto(str(client.base_url))
            expect(page.get_by_role("heading", name="Loading the encoder")).to_be_visible()
            search(page, "red")
            loaded.set()
            expect(page.get_by_text("Indexing 3 of 4")).to_be_visible()
            expect(page.get_by_text("1 file could not be read")).to_be_visible()
            expect(first_result(page)).to_contain_text("day1/cam.mp4")
            expect(page.get_by_text("These results cover 1 of 3 videos")).to_be_visible()
            expect(first_result(page).locator("img")).not_to_have_js_property("naturalWidth", 0)
        finally:
            loaded.set()
            go_on.set()
        expect(page.get_by_text("3 videos, 44 s")).to_be_visible()
        button(page, "The index has changed. Search again").click()
        expect(page.get_by_text("among 3 videos")).to_be_visible()
        expect(first_result(page)).to_contain_text(re.compile("day1/cam.mp4.*0:11.0 – 0:14.0"))
        search(page, "blue")
        expect(first_result(page)).to_contain_text("other.mp4")
        page.reload()
        expect(first_result(page)).to_contain_text("other.mp4")
        page.go_back()
        expect(first_result(page)).to_contain_text("day1/cam.mp4")
        expect(page.get_by_label("Describe a moment")).to_have_value("red")
        search(page, "?!")
        expect(page.get_by_text("has no words")).to_be_visible()
        search(page, "red " * 20)
        expect(page.get_by_text("its end was ignored")).to_be_visible()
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
    page.mouse.click(*point_on_timeline(page, 13 / 20))
    page.keyboard.press("Space")
    wait_until_paused_at(page, 14)
    expect(page.locator("#curve")).to_have_attribute("d", re.compile(r"\d"))
    expect(page.get_by_role("link", name="Result 0:11.0 – 0:14.0")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Download clip").click()
    assert download.value.suggested_filename == "red_01_cam_11.0-14.0s.mp4"
    with av.open(str(download.value.path())) as clip:
        assert [colour_of(frame.to_ndarray(format="rgb24")) for frame in clip.decode(video=0)] == ["red"] * 30
    page.keyboard.press("n")
    with page.expect_download() as download:
        button(page, "Download clip").click()
    assert download.value.suggested_filename.startswith("red_02_")

    page.goto(f"{site}/?q=green")
    expect(first_result(page)).to_contain_text("day2/cam.avi")
    page.route("**/playback", lambda route: route.fulfill(json={"ready": False}))
    first_result(page).click()
    expect(page.get_by_text("Making a copy that browsers can play")).to_be_visible()
    page.unroute_all(behavior="wait")
    expect(page.locator("video")).to_have_js_property("paused", False)
    page.keyboard.press("Space")
    page.mouse.click(*point_on_timeline(page, 2 / 14))
    wait_until_paused_at(page, 2)
    until(lambda: colour_on_screen(page) == "green", 10)
    page.reload()
    expect(page.get_by_role("heading", name="day2/cam.avi")).to_be_visible()
    page.goto(f"{site}/?video=12ab")
    expect(page.get_by_text("The link may be damaged")).to_be_visible()


def test_every_match_can_be_reached_and_the_closest_stand_apart(page, tmp_path, encoder):
    write_scenes(tmp_path / "videos" / "many.mp4", [("grey", 6), ("red", 3)] * 14)
    for seconds in (20, 21):
        write_scenes(tmp_path / "videos" / f"{seconds}.mp4", [("grey", seconds)])
    matches, closest = page.locator(".card:not(.closest)"), page.locator(".apart ~ li .closest")
    with serving(tmp_path, encoder) as client:
        assert [result["confident"] for result in client.get("/api/search?q=red&all=true").json()] == [True] * 14
        page.goto(f"{client.base_url}/?q=red")
        expect(matches).to_have_count(12)
        button(page, "Show more").click()
        expect(page.get_by_text("14 matching moments among 3 videos")).to_be_visible()
        expect(matches).to_have_text([re.compile("many.mp4")] * 14)
        expect(page.get_by_text("Nothing matches well")).to_be_hidden()
        search(page, "blue")
        expect(page.get_by_role("heading", name="Nothing matches well")).to_be_visible()
        expect(matches).to_have_count(0)
        closest.first.click()
        expect(page.locator("#curve")).to_have_attribute("d", re.compile(r"\d"))
        top, level = (page.locator(name).bounding_box()["y"] for name in ("#curve", "#level"))
        assert top > level, "a curve without a match must not be stretched"
        search(page, "red blue")
        expect(closest.first).to_contain_text("Unseen: blue")
        expect(matches).to_have_count(0)


def test_the_count_is_that_of_the_search_and_not_of_an_earlier_status(page, site, server):
    status = server[1].get("/api/status").json()
    status["indexing"]["videos"] = 1
    page.route("**/api/status", lambda route: route.fulfill(json=status))
    page.goto(f"{site}/?q=red")
    expect(page.get_by_text("among 3 videos")).to_be_visible()


def test_the_printed_address_opens_the_page_and_so_does_a_bookmark(browser, site):
    with browser.new_context() as context:
        page = context.new_page()
        assert page.goto(site).status == 401
        expect(page.locator("body")).to_have_text(re.compile("^This server needs its token"))
        page.goto(f"{site}/?token={TOKEN}")
        assert page.url == f"{site}/" and context.cookies()[0]["expires"] > 0
        page.goto(f"{site}/?q=red")
        expect(first_result(page)).to_contain_text("day1/cam.mp4")


def test_labels_are_accepted_mended_dragged_marked_and_undone(page, site, table):
    open_red(page, site)
    button(page, "Save label").click()
    expect(first_result(page).get_by_text("Labelled")).to_be_visible()
    assert rows(table) == ["day1/cam.mp4,11,14,red"]
    field(page, "Sentence").fill("a red square")
    page.keyboard.press("Enter")
    expect_message(page, "Label updated.")
    assert rows(table) == ["day1/cam.mp4,11,14,a red square"]

    x, y = point_on_timeline(page, 14 / 20)
    page.mouse.move(x + 4, y)
    page.mouse.down()
    page.mouse.move(point_on_timeline(page, 16 / 20)[0] + 4, y, steps=3)
    page.mouse.up()
    page.get_by_role("slider", name="Start of the span").press("Shift+ArrowLeft")
    page.keyboard.press("s")
    expect_message(page, "Label updated. 0:10.0")
    assert [float(time) for time in rows(table)[0].split(",")[1:3]] == pytest.approx([10, 16], abs=0.05)

    for key in ["m", *["ArrowLeft"] * 6, "i", "ArrowRight", "ArrowRight", "o", "s"]:
        page.keyboard.press(key)
    expect_message(page, "Label saved.")
    assert rows(table)[1] == "day1/cam.mp4,4,6,a red square"
    button(page, "Undo").click()
    expect_message(page, "Undid saving")
    tab(page, "Labels")
    button(page, "Undo editing 'a red square'").click()
    expect_message(page, "Undid editing")
    assert rows(table) == ["day1/cam.mp4,11,14,a red square"]


def test_times_are_read_as_people_type_them_and_a_wrong_span_is_not_saved(page, site, table):
    def save(start, end):
        field(page, "Start").fill(start)
        field(page, "End").fill(end)
        page.keyboard.press("Enter")

    open_red(page, site)
    for start, end, error in [
        ("18", "12", "must end after it starts"),
        ("65", "70", "starts at 1:05.0, and the video ends at 0:20.0"),
        ("1:05", "1 min 10 s", "starts at 1:05.0"),
        ("soon", "3", "The start is not a time"),
    ]:
        save(start, end)
        expect(page.get_by_text(error)).to_be_visible()
        expect(field(page, "Start")).to_have_value(start)
    assert not table.exists()
    save("2,5", "0:04.25")
    expect_message(page, "Label saved. 0:02.5 – 0:04.25")
    save("18 s", "99")
    expect_message(page, "Label saved. 0:18.0 – 0:20.0, “red”. Its end was cut")
    expect(field(page, "End")).to_have_value("0:20.0")
    assert rows(table) == ["day1/cam.mp4,2.5,4.25,red", "day1/cam.mp4,18,20,red"]


def test_a_moment_marked_from_a_label_is_a_second_one_and_both_can_be_picked(page, site, table):
    table.write_text("video,start,end,query\nday1/cam.mp4,2.123,16,first\n")
    page.goto(f"{site}/?view=labels")
    page.get_by_role("link", name="Watch: first").click()
    expect(page.locator("video")).to_have_js_property("paused", False)
    page.keyboard.press("Space")
    for seconds, key in [(5, "i"), (8, "o")]:
        page.mouse.click(*point_on_timeline(page, seconds / 20))
        page.keyboard.press(key)
    field(page, "Sentence").fill("second")
    page.keyboard.press("Enter")
    expect_message(page, "Label saved.")
    assert rows(table)[0] == "day1/cam.mp4,2.123,16,first" and rows(table)[1].endswith(",second")
    marks = page.locator("#lane-labels a")
    assert marks.nth(0).bounding_box()["y"] + 14 <= marks.nth(1).bounding_box()["y"]
    marks.nth(0).click()
    expect(field(page, "Sentence")).to_have_value("first")
    field(page, "Sentence").fill("mended")
    page.keyboard.press("Enter")
    expect_message(page, "Label updated.")
    assert rows(table)[0] == "day1/cam.mp4,2.123,16,mended"


def test_typed_text_outlasts_other_rows_the_player_a_reload_and_a_conflict(page, site, table):
    table.write_text("video,start,end,query\nother.mp4,1,2,one\nother.mp4,3,4,two\n")
    open_red(page, site)
    field(page, "Sentence").fill("half a thou")
    field(page, "End").fill("15")
    button(page, "Close").click()
    first_result(page).click()
    expect(field(page, "Sentence")).to_have_value("half a thou")

    tab(page, "Labels")
    button(page, "Edit: one").click()
    page.keyboard.type("!")
    button(page, "Edit: two").click()
    field(page, "Sentence").first.fill("second")
    page.reload()
    expect(field(page, "Sentence").last).to_have_value(re.compile("!"))
    table.write_text("video,start,end,query\nother.mp4,1,2,one\nother.mp4,3,5,two\n")
    button(page, "Save").first.click()
    expect(page.get_by_text("has meanwhile become “two”, 0:03.0 – 0:05.0")).to_be_visible()
    button(page, "Save").first.click()
    expect_message(page, "Label updated.")
    assert rows(table) == ["other.mp4,1,2,one", "other.mp4,3,5,second"]


def test_one_label_is_deleted_at_a_time_and_notices_end(page, site, table):
    table.write_text(before := "video,start,end,query\nother.mp4,1,2,one\nother.mp4,3,4,two\nother.mp4,5,6,three\n")
    page.goto(f"{site}/?view=labels")
    button(page, "Delete: three").hover()
    for clicks in (1, 2):
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        expect_message(page, "Label deleted.")
        if clicks == 1:
            expect(page.locator("#labels li").first).to_be_focused()
            button(page, "Delete: two").hover()
    page.reload()
    page.get_by_text("Removed (1)").click()
    table.chmod(0o444)
    button(page, "Restore: three").click()
    expect_message(page, "is read-only")
    table.chmod(0o644)
    expect(page.get_by_text("is read-only")).to_have_count(0)
    button(page, "Restore: three").click()
    expect_message(page, "Label restored.")
    assert table.read_text() == before

    table.write_text("video,start,end,query\nother.mp4,1,soon,one\n")
    expect(page.get_by_text("Line 2: column 'end': 'soon' is not a time")).to_be_visible()
    expect(page.get_by_text("Another program has changed")).to_be_visible()
    button(page, "Dismiss").click()
    expect(page.get_by_text("Another program has changed")).to_have_count(0)


def test_long_lists_renames_and_missing_videos(page, tmp_path, encoder):
    for number in range(26):
        write_scenes(tmp_path / "videos" / f"{number:02}.mp4", [("grey", 0.1 * number + 1), ("red", 2)])
    (table := tmp_path / "moments.csv").write_text(
        "video,start,end,query\n00.mp4,1,2,x\ngone.mp4,1,2,y\ngone.mp4,2,3,z\n"
    )
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?q=red")
        button(page, "Show more").click()
        cards, opened = page.locator(".card"), page.locator(".card[aria-current]")
        cards.nth(14).click()
        field(page, "Start").fill("0")
        field(page, "End").fill("2,75")
        page.evaluate("sessionStorage.clear()")
        page.reload()
        expect(cards).to_have_count(24)
        expect(field(page, "End")).to_have_value("0:02.75")
        expect(opened).to_be_in_viewport(ratio=0.9)
        for _ in range(8):
            page.keyboard.press("n")
        expect(cards.nth(22)).to_have_attribute("aria-current", "true")
        expect(opened).to_be_in_viewport(ratio=0.9)
        cards.nth(21).hover()
        borders = cards.evaluate_all("cards => cards.map(card => getComputedStyle(card).borderColor)")
        assert borders.count(borders[22]) == 1

        page.get_by_role("link", name="All videos").click()
        (tmp_path / "videos" / "00.mp4").rename(tmp_path / "videos" / "zebra.mp4")
        page.get_by_label("Filter the videos by name").fill("ZEB")
        button(page, "Rescan").click()
        expect(cards).to_have_text([re.compile("zebra.mp4")])
        shutil.copy(tmp_path / "videos" / "01.mp4", tmp_path / "videos" / "twin.mp4")
        rescan(client)
        page.get_by_label("Filter the videos by name").fill("twin")
        page.get_by_role("link", name="twin.mp4").click()
        expect(page.get_by_role("heading", name="twin.mp4")).to_be_visible()

        tab(page, "Labels")
        expect(page.get_by_text("00.mp4 is now zebra.mp4")).to_be_visible()
        expect(page.get_by_text("The video is missing for 2 labels")).to_be_visible()
        page.get_by_text("Link the labels of 1 missing video").click()
        page.get_by_label("The video for gone.mp4").fill("07.mp4")
        button(page, "Link: gone.mp4").click()
        expect_message(page, "2 labels linked to 07.mp4.")
        assert rows(table) == ["zebra.mp4,1,2,x", "07.mp4,1,2,y", "07.mp4,2,3,z"]


def test_markup_stays_text_and_faults_are_explained_in_a_narrow_window(page, tmp_path, encoder):
    markup = '<img src=x id="made">' + "w" * 60
    video = write_scenes(tmp_path / "videos" / f"{markup}.mp4", [("grey", 2), ("red", 2)])
    page.set_viewport_size({"width": 340, "height": 640})
    with serving(tmp_path, encoder) as client:
        page.goto(str(client.base_url))
        search(page, markup)
        expect(page.get_by_text("among 1 video")).to_be_visible()
        first_result(page).click()
        button(page, "Save label").click()
        expect(page.get_by_text("Label saved.")).to_be_visible()
        (tmp_path / "moments.csv").chmod(0o444)
        expect(page.get_by_role("alert")).to_contain_text("is read-only")
        for name in ("Search", "Improve", "Labels"):
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
            tab(page, name)
        expect(page.locator("#labels")).to_contain_text(f"{markup}{markup}.mp4")
        assert page.locator("#made").count() == 0 and page.evaluate("document.documentElement.scrollWidth") <= 340
        video.unlink()
        page.get_by_role("link", name="Watch").click()
        expect(page.get_by_text("may have been moved away or deleted")).to_be_visible()


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, encoder):
    """A server of 7 videos. Their labels wait in all.csv."""
    root = tmp_path_factory.mktemp("labelled")
    write_labelled_videos(root / "videos", root / "all.csv", 7)
    with serving(root, encoder) as client:
        yield root, client


def use_all_labels(root):
    (root / "moments.csv").write_text((root / "all.csv").read_text() + "gone.mp4,1,2,red\n0.mp4,70,80,red\n")


@pytest.fixture(scope="module")
def trained(labelled):
    """The same server, once it has trained Model 1."""
    root, client = labelled
    use_all_labels(root)
    client.post("/api/training").raise_for_status()
    until(lambda: client.get("/api/status").json()["training"]["state"] != "running", 600)
    return root, client


def red_with(client, model):
    client.put("/api/model", json={"id": model}).raise_for_status()
    return client.get("/api/search?q=red").json()


@pytest.fixture
def chosen(trained, tmp_path):
    """A copy of its folder with Model 1 chosen, and what zero-shot and that model find."""
    root, client = trained
    found = red_with(client, "zero-shot"), red_with(client, "model_1")
    return shutil.copytree(root, tmp_path / "copy"), *found


def test_training_says_which_labels_it_lacks(page, labelled):
    root, client = labelled
    (root / "moments.csv").unlink(missing_ok=True)
    page.goto(f"{client.base_url}/?view=improve")
    expect(page.get_by_text("Training needs labels in at least 3 videos")).to_be_visible()
    expect(button(page, "Train a model")).to_be_disabled()
    assert "too few labels to train" in client.post("/api/training").json()["detail"]
    use_all_labels(root)
    expect(page.locator("#label-supply")).to_have_text(
        "14 labels in 7 videos. To tell whether a model beats zero-shot, you need labels in 18 more videos, and "
        "about 54 more labels. Left out: 1 label (the video is missing). "
        "Left out: 1 label (starts after the video ends)."
    )


def test_one_training_runs_beside_searches_until_it_is_cancelled(page, labelled):
    root, client = labelled
    use_all_labels(root)
    before = set(root.glob("moments.csv.caem/model_*"))
    page.goto(f"{client.base_url}/?view=improve")
    button(page, "Train a model").dblclick()
    expect(page.get_by_role("progressbar", name="Training")).to_be_visible()
    expect(button(page, "Train a model")).to_be_focused()
    expect(page.locator("#toast")).to_be_empty()
    assert client.post("/api/training").status_code == 409 and client.get("/api/search?q=red").is_success
    button(page, "Cancel").click()
    expect(page.get_by_text("Training was cancelled.")).to_be_visible()
    assert set(root.glob("moments.csv.caem/model_*")) == before


def test_a_trained_model_is_private_and_compared_with_zero_shot(page, trained):
    root, client = trained
    assert (root / "moments.csv.caem" / "model_1").stat().st_mode & 0o077 == 0
    page.goto(f"{client.base_url}/?view=improve")
    expect(page.locator("#training-text")).to_have_text("Model 1 is ready.")
    expect(page.get_by_text("n = 4 labels in 2 held-out videos")).to_be_visible()
    expect(page.get_by_text("too few labels to tell")).to_be_visible()
    expect(page.get_by_role("row", name="mIoU")).to_contain_text(re.compile(r"\d+\.\d.*\d+\.\d"))
    page.set_viewport_size({"width": 340, "height": 640})
    assert page.evaluate(HEADINGS_ARE_WHOLE) and page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_chosen_model_searches(page, trained):
    _, client = trained
    zero_shot = red_with(client, "zero-shot")
    page.goto(f"{client.base_url}/?view=improve")
    page.get_by_role("radio", name="Model 1").check()
    expect(page.get_by_text("Model 1 searches from now on.")).to_be_visible()
    assert client.get("/api/search?q=red").json() != zero_shot


def test_the_choice_outlasts_a_restart_until_its_model_is_deleted(page, chosen, encoder):
    root, zero_shot, with_model = chosen
    workdir = root / "moments.csv.caem"
    with serving(root, encoder) as client:
        page.goto(f"{client.base_url}/?q=red")
        expect(page.get_by_text("among 7 videos · Model 1")).to_be_visible()
        assert client.get("/api/search?q=red").json() == with_model
        (shutil.copytree(workdir / "model_1", workdir / "model_2") / "comparison.json").write_text("{")
        tab(page, "Improve")
        expect(page.get_by_text("Its scores cannot be read")).to_be_visible()
        expect(page.get_by_role("radio", name="Model 1")).to_be_checked()
        page.on("dialog", lambda dialog: dialog.accept())
        button(page, "Delete Model 1").click()
        expect(page.get_by_role("radio", name="Zero-shot")).to_be_checked()
        assert not (workdir / "model_1").exists() and client.get("/api/search?q=red").json() == zero_shot
        assert client.delete("/api/models/zero-shot").status_code == 400
        client.put("/api/model", json={"id": "model_2"}).raise_for_status()


def test_a_chosen_model_that_has_gone_leaves_zero_shot_and_keeps_its_number(chosen, encoder):
    root, zero_shot, _ = chosen
    workdir = root / "moments.csv.caem"
    shutil.rmtree(workdir / "model_1")
    files.write_json(files.Path(workdir / "choice.json"), {"format_version": 1, "id": "model_2"})
    with serving(root, encoder) as client:
        assert "chosen model cannot be used" in client.get("/api/status").json()["warnings"][0]
        assert client.get("/api/search?q=red").json() == zero_shot
        client.post("/api/training")
        assert until(lambda: [folder.name for folder in workdir.glob("model_*")]) == ["model_3"]


@pytest.mark.parametrize(
    "asked, verdict",
    [
        (["long"], "does better than zero-shot"),
        (["red"], "does worse than zero-shot"),
        (["long", "red"], "no clear difference"),
    ],
    ids=["better", "worse", "no clear difference"],
)
def test_each_verdict_on_made_up_rows(page, tmp_path, encoder, asked, verdict):
    """Zero-shot finds the red seconds. The labels that train go on for 6 more, and those held out may or may not."""
    names = [str(number) for number in range(25)]
    held_out = [query.video for query in carve([Query(0, name, "", 0, ()) for name in names], TEST_SHARE, "test")[1]]
    sample = write_scenes(tmp_path / "sample.mp4", [("grey", 1), ("red", 1)])
    store, extractor = open_index(files.absolute(tmp_path / "index"), encoder, 1.0)
    colours = list(extractor.features(sample)[0])
    lines = ["video,start,end,query"]
    (tmp_path / "videos").mkdir()
    for number, name in enumerate(names):
        start = 2 + number % 13
        made_up = np.array([colours[start <= second < start + 6] for second in range(30)])
        (file := tmp_path / "videos" / f"{name}.mp4").touch()
        store.add(checksum := files.digest(name) * 4, [made_up], 30.0)
        store.record(str(file.parent.resolve()), {file.name: FileEntry(stamp_of(file), checksum, None)})
        kind = asked[held_out.index(name) % len(asked)] if name in held_out else "long"
        lines += [f"{file.name},{start},{start + (12 if kind == 'long' else 6)},red{'!' * n}" for n in range(3)]
    (tmp_path / "moments.csv").write_text("\n".join(lines))
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?view=improve")
        expect(page.locator("#label-supply")).to_have_text("75 labels in 25 videos.")
        button(page, "Train a model").click()
        until(lambda: client.get("/api/status").json()["training"]["state"] not in ("idle", "running"), 600)
        expect(page.locator(".model .notice")).to_contain_text(verdict)
        expect(page.get_by_text("n = 24 labels in 8 held-out videos")).to_be_visible()


def test_speech_is_transcribed_found_read_and_narrowed(page, tmp_path, encoder, monkeypatch):
    use_bag_of_words(monkeypatch)
    use_transcriber(monkeypatch)
    videos = write_videos(tmp_path / "videos")
    write_srt(videos / "other.srt", [(1, 3, "sugar &lt;img src=x onerror=alert(1)&gt;")])
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?q=okonkwo&in=speech")
        page.get_by_role("button", name="Transcribe").click()
        until(lambda: client.get("/api/search?q=okonkwo&in=speech").json()[0]["confident"])
        page.get_by_role("button", name="Search", exact=True).click()
        expect(first_result(page)).to_contain_text(LECTURE[2][2])
        first_result(page).click()
        expect(page.locator("#words .said")).to_contain_text("Okonkwo")
        page.locator("video").evaluate("video => video.pause()")
        page.locator("#words button").nth(1).click()
        expect(page.locator("video")).to_have_js_property("currentTime", 4)

        (note,) = client.get("/api/answer", params={"q": "red " * 20}).json()["notes"]
        assert "its end was ignored" in note

        page.goto(f"{client.base_url}/?q=sugar&in=speech")
        page.get_by_text("Narrow the search").click()
        page.get_by_label("But not").fill("DAY")
        page.get_by_label("But not").press("Enter")
        expect(page.locator("#summary")).to_contain_text("1 matching moment among 1 video")
        expect(first_result(page).locator("q")).to_have_text("sugar <img src=x onerror=alert(1)>")


def test_a_file_of_sound_plays_with_the_track_that_matched(page, tmp_path, encoder, monkeypatch):
    use_bag_of_words(monkeypatch)
    use_transcriber(monkeypatch)
    monkeypatch.setattr("caem_jax.search.speech.transcripts.DEFAULT_TRANSCRIBER", "absent")
    (videos := tmp_path / "videos").mkdir()
    write_sound(videos / "talk.wav", np.zeros((1, 20 * 16_000)))
    write_sound(videos / "music.mka", np.zeros((1, 3 * 16_000)))
    write_srt(videos / "talk.de.srt", [(9, 12, "Guten Morgen")])
    write_srt(videos / "talk.en.srt", LECTURE)
    with serving(tmp_path, encoder) as client:
        page.goto(f"{client.base_url}/?q=okonkwo")
        page.get_by_role("button", name="Transcribe").click()
        expect(page.locator("#found .notice.bad")).to_have_text("Could not download absent. Transcribe")
        monkeypatch.setattr("caem_jax.search.speech.transcripts.DEFAULT_TRANSCRIBER", "present")
        page.get_by_role("button", name="Transcribe").click()
        expect(page.get_by_text("No words were heard in 1 video")).to_be_visible()
        expect(page.locator("#found .notice.bad")).to_have_count(0)
        first_result(page).click()
        page.wait_for_function("() => document.querySelector('video')?.currentTime > 9.1")
        expect(page.locator("#words .said").first).to_contain_text("Okonkwo")
        page.get_by_label("Subtitles").select_option("talk.de.srt")
        expect(page.locator("#words span")).to_have_text(["Guten Morgen"])
        page.get_by_role("button", name="More like this").click()
        expect(page).to_have_url(re.compile("but="))
        expect(page.locator("#summary")).to_contain_text("0 matching moments")


def test_a_picture_and_a_moment_are_queries(page, site, server, tmp_path):
    list(FrameReader(server[0] / "videos" / "other.mp4", 1).pictures())[6].save(tmp_path / "still.png")
    page.goto(site)
    page.locator("#picture").set_input_files({"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
    expect_message(page, "notes.png")
    dropped = page.evaluate_handle(
        "bytes => { const held = new DataTransfer(); held.items.add(new File([new Uint8Array(bytes)], 'still.png')); "
        "return held; }",
        list((tmp_path / "still.png").read_bytes()),
    )
    page.dispatch_event("main", "drop", {"dataTransfer": dropped})
    expect(first_result(page)).to_contain_text("0:04.0 – 0:10.0")
    with page.expect_download() as saved:
        page.get_by_role("button", name="EDL").click()
    assert "00:00:04:00 00:00:10:00" in saved.value.path().read_text()
    first_result(page).click()
    page.get_by_role("button", name="More like this").click()
    expect(page.locator("#summary")).to_contain_text("like other.mp4 at 0:04.0")
    expect(page.locator("#results")).not_to_contain_text("0:04.0 – 0:10.0")


def test_more_results_go_below_those_on_show_and_those_are_what_is_downloaded(page, site, server):
    answer = server[1].get("/api/answer?q=red").json()
    moments = [answer["results"][0] | {"start": start, "end": start + 1} for start in range(14)]
    answers = [{"json": answer | {"results": moments[2:]}}, {"status": 500}, {"json": answer | {"results": moments}}]
    page.route("**/api/answer?*", lambda route: route.fulfill(**answers.pop(0)))
    page.goto(f"{site}/?q=red")
    button(page, "Show more").click()
    expect(page.get_by_text("status 500")).to_be_visible()
    expect(page.locator(".card")).to_have_count(12)
    button(page, "Show more").click()
    starts = [*range(2, 14), 0, 1]
    expect(page.locator(".card")).to_have_text([re.compile(f"0:{start:02}.0 –") for start in starts])
    expect(page.get_by_text("14 moments for an editor")).to_be_visible()
    with page.expect_download() as saved:
        button(page, "EDL").click()
    assert list(map(int, re.findall(r" C +00:00:(\d\d)", saved.value.path().read_text()))) == starts


def test_an_edit_that_is_not_saved_is_marked_and_has_a_way_back(page, site):
    open_red(page, site)
    field(page, "End").fill("18")
    button(page, "Close").click()
    expect(first_result(page)).to_contain_text("Edited, and not saved")
    first_result(page).click()
    button(page, "Back to 0:11.0 – 0:14.0").click()
    expect(field(page, "End")).to_have_value("0:14.0")
    expect(first_result(page)).not_to_contain_text("Edited")
    expect(page.locator("#watch")).to_be_focused()


def test_a_clip_can_be_asked_for_while_another_is_cut_and_space_stays_the_players(page, site):
    held, names = [], []
    open_red(page, site)
    page.route("**/clip?*", lambda route: held.append(route))
    page.on("download", lambda download: names.append(download.suggested_filename))
    for end in ("12", "13"):
        field(page, "End").fill(end)
        button(page, "Download clip").click()
        expect(button(page, "Cutting…")).to_be_visible()
    expect(page.locator("#watch")).to_be_focused()
    until(lambda: page.title() and len(held) == 2)
    for route in held:
        route.continue_()
    until(lambda: page.title() and len(names) == 2)
    assert sorted(names) == ["red_01_cam_11.0-12.0s.mp4", "red_01_cam_11.0-13.0s.mp4"]


@pytest.mark.parametrize(("query", "sentence"), [('"red"', "red"), ('"red" and "red"', '"red" and "red"')])
def test_a_quoted_query_is_labelled(page, site, query, sentence):
    page.goto(f"{site}/?q={query}")
    first_result(page).click()
    button(page, "Save label").click()
    expect_message(page, f"“{sentence}”")
    expect(first_result(page)).to_contain_text("Labelled")


def test_a_retyped_date_counts_once_it_is_whole_and_back_drops_half_a_query(page, site):
    page.goto(f"{site}/?q=red&after=2020-03-03")
    page.get_by_text("Narrow the search").click()
    page.get_by_label("From the date").press_sequentially("11112021")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{site}/?q=red&after=2021-11-11")
    page.get_by_label("Describe a moment").fill("half a")
    page.go_back()
    expect(page.get_by_label("Describe a moment")).to_have_value("red")


def test_the_oldest_of_many_labels_can_be_reached(page, site, table):
    table.write_text("video,start,end,query\n" + "".join(f"other.mp4,1,2,label {n}\n" for n in range(201)))
    page.goto(f"{site}/?view=labels")
    button(page, "Show more").click()
    expect(page.locator("#labels li").last).to_contain_text("label 0")
