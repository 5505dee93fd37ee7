import concurrent.futures
import hashlib
import http.server
import io
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from caem_jax.readers.annotations import read_annotations

pytest.importorskip("fastapi", reason="needs the web extra")

import av
from made_up_speech import LECTURE, use_bag_of_words, write_srt
from made_up_videos import colour_of, write_scenes
from PIL import Image
from serving import TOKEN, client_of, rescan, serving, until, write_videos

from caem_jax.search import ONLY_SAID, UNKNOWN_WORDS
from caem_jax.web.server import access_token, listen


@pytest.fixture(scope="module")
def shared(tmp_path_factory, encoder):
    write_videos((root := tmp_path_factory.mktemp("served")) / "videos")
    with serving(root, encoder) as client:
        yield root, client


@pytest.fixture
def client(shared):
    root, client = shared
    yield client
    (root / "moments.csv").unlink(missing_ok=True)
    shutil.rmtree(root / "moments.csv.caem", ignore_errors=True)


@pytest.fixture
def labels(shared):
    return shared[0] / "moments.csv"


def best(client, query):
    return client.get("/api/search", params={"q": query}).raise_for_status().json()[0]


def label_for(client, **changes):
    return {"video_id": best(client, "red")["video_id"], "start": 11, "end": 14, "query": "red"} | changes


def frames_of(content):
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        return [colour_of(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def test_a_result_comes_with_its_picture_its_curve_and_its_clip(client):
    result = best(client, "red")
    assert (result["video"], result["start"], result["end"]) == ("day1/cam.mp4", 11, 14)
    video = f"/api/videos/{result['video_id']}"
    assert colour_of(np.asarray(Image.open(io.BytesIO(client.get(f"{video}/thumbnail?at=12").content)))) == "red"
    curve = client.get(f"{video}/curve?q=red&start=8&end=16").json()
    assert curve["times"] == [7.5 + n for n in range(10)]
    assert sorted(np.array(curve["times"])[np.argsort(curve["scores"])[-3:]]) == [11.5, 12.5, 13.5]
    clip = client.get(f"{video}/clip", params={"start": 10.5, "end": 12, "q": 'red"\r\nX-Added: 1'})
    assert frames_of(clip.content) == ["grey"] * 5 + ["red"] * 10
    assert clip.headers["content-disposition"] == 'attachment; filename="red-X-Added-1_cam_10.5-12.0s.mp4"'


def test_a_video_is_served_in_ranges_and_an_avi_as_a_kept_preview(client, shared):
    part = client.get(f"/api/videos/{best(client, 'red')['video_id']}/media", headers={"Range": "bytes=100-199"})
    assert (part.status_code, part.content) == (206, (shared[0] / "videos/day1/cam.mp4").read_bytes()[100:200])
    address = f"/api/videos/{best(client, 'green')['video_id']}/media"
    first, again = client.get(address), client.get(address)
    assert frames_of(first.content) == ["green"] * 50 + ["grey"] * 90
    assert first.headers["etag"] == again.headers["etag"]


def test_a_label_is_added_changed_deleted_and_restored(client, labels):
    added = client.post("/api/labels", json=label_for(client, end=99, query=" a  red\nsquare ")).json()
    assert labels.read_text() == "video,start,end,query\nday1/cam.mp4,11,20,a red square\n"
    changed = client.patch(f"/api/labels/{added['id']}", json={"end": 13.456}).json()
    assert client.patch(f"/api/labels/{added['id']}", json={"end": 15}).status_code == 409
    assert client.delete(f"/api/labels/{changed['id']}").status_code == 204
    assert client.get("/api/labels").json()["removed"] == [changed | {"elsewhere": False}]
    assert client.post(f"/api/labels/{changed['id']}/restore").json() == changed
    assert labels.read_text() == "video,start,end,query\nday1/cam.mp4,11,13.46,a red square\n"


def test_a_change_is_undone_unless_another_has_followed(client, labels):
    assert client.post("/api/labels/undo").status_code == 409
    client.post("/api/labels", json=label_for(client))
    first = client.get("/api/labels").json()["last_change"]
    client.post("/api/labels", json=label_for(client, query="again"))
    assert client.post("/api/labels/undo", params={"change": first["id"]}).status_code == 409
    assert client.post("/api/labels/undo").json()["description"] == "saving 'again'"
    assert labels.read_text() == "video,start,end,query\nday1/cam.mp4,11,14,red\n"


def test_labels_follow_a_renamed_folder_and_stay_away_from_another_card(tmp_path, encoder):
    videos, labels = tmp_path / "videos", tmp_path / "moments.csv"
    write_scenes(videos / "card" / "C1.mp4", [("grey", 2), ("red", 3)])
    labels.write_text("video,start,end,query\ncard/C1.mp4,2,5,red\n")
    with serving(tmp_path, encoder) as client:
        (videos / "card").rename(videos / "day1")
        rescan(client)
        assert labels.read_text() == "video,start,end,query\nday1/C1.mp4,2,5,red\n"
    write_scenes(videos / "day1" / "C1.mp4", [("blue", 6)])
    with serving(tmp_path, encoder) as client:
        listed = client.get("/api/labels").json()
        assert listed["labels"][0]["video_id"] is None and listed["supply"]["labels"] == 0
        assert "Other footage now lies at day1/C1.mp4" in listed["notices"][0]["text"]


def test_the_index_and_its_previews_are_closed_to_other_users(client, shared):
    client.get(f"/api/videos/{best(client, 'green')['video_id']}/media").raise_for_status()
    index = shared[0] / "index"
    copies = [index, *index.glob("rows/*"), *index.glob("previews/*.mp4")]
    assert [path.stat().st_mode & 0o077 for path in copies] == [0] * 9


def test_a_label_finds_its_video_without_the_suffix_but_not_in_another_folder(client, labels):
    labels.write_text("video,start,end,query\nday1/cam,1,2,x\nday3/cam.mp4,1,2,x\ncam,1,2,x\n")
    found = [label["video_id"] for label in client.get("/api/labels").json()["labels"]]
    assert found == [best(client, "red")["video_id"], None, None]


@pytest.mark.parametrize(
    "change, status",
    [
        ({"start": 14}, 400),
        ({"start": 25, "end": 30}, 400),
        ({"start": -1}, 422),
        ({"end": "nan"}, 422),
        ({"query": " ?! "}, 400),
        ({"query": "a\0b"}, 400),
        ({"query": "a" * 1001}, 422),
        ({"video_id": "day1/cam.mp4"}, 422),
        ({"video_id": "0" * 16}, 404),
    ],
)
def test_a_bad_label_gets_a_message_and_is_not_saved(client, labels, change, status):
    answer = client.post("/api/labels", json=label_for(client, **change))
    assert answer.status_code == status and answer.json()["detail"].endswith(".") and not labels.exists()


def test_a_read_only_file_is_explained_and_searching_goes_on(client, labels):
    labels.write_text("video,start,end,query\n")
    labels.chmod(0o444)
    answer = client.post("/api/labels", json=label_for(client))
    assert answer.status_code == 403 and "moments.csv is read-only" in answer.json()["detail"]
    assert client.get("/api/status").json()["warnings"] == [answer.json()["detail"]]
    assert labels.read_text() == "video,start,end,query\n"


def test_sixteen_clients_lose_no_label(client, labels):
    def work(number):
        for turn in range(3):
            client.post("/api/labels", json=label_for(client, query=f"{number} and {turn}")).raise_for_status()

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    saved = sorted(query.sentence for query in read_annotations(labels).queries)
    assert saved == sorted(f"{number} and {turn}" for number in range(16) for turn in range(3))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_another_site_can_neither_read_nor_write(client, labels, headers):
    assert client.get("/api/videos", headers=headers).status_code == 403
    assert client.post("/api/labels", json=label_for(client), headers=headers).status_code == 403
    assert not labels.exists()


def test_the_page_opens_from_a_link_and_through_a_tunnel_but_not_in_a_frame(client):
    page = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert page.status_code == 200 and "frame-ancestors 'none'" in page.headers["content-security-policy"]
    for host in ("localhost:9000", "[::1]:9000", "[::1]"):
        assert client.get("/api/status", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


def test_a_path_opens_no_file(client):
    for path in ("api/videos/other.mp4/media", "api/videos/day1%2Fcam.mp4/media", "static/%2e%2e/app.py"):
        assert client.get(path).status_code in (404, 422)


def test_large_requests_are_refused(client):
    assert client.post("/api/labels", content=b" " * 65_537).status_code == 413
    assert client.post("/api/labels", content=iter([b" " * 40_000] * 2)).status_code == 413
    assert client.get("/api/search", params={"q": "a" * 17_000}).status_code == 414
    assert client.get("/api/search?q=red&top_k=100001").status_code == 422


def test_every_route_is_described(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert {"/api/search", "/api/labels", "/api/training"} < paths.keys()
    assert all(route["description"] for methods in paths.values() for route in methods.values())


def test_the_token_is_kept_where_only_the_user_can_read_it(monkeypatch, tmp_path):
    monkeypatch.delenv("CAEM_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    token, file = access_token(), tmp_path / "caem_jax" / "token"
    assert access_token() == token == file.read_text() and file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    assert access_token() != token and file.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("CAEM_TOKEN", TOKEN)
    assert access_token() == TOKEN


def test_a_token_is_needed_as_a_header_or_traded_for_a_cookie(client):
    assert client.get("/api/status", headers={"Host": "box"}).is_success
    with client_of(client.base_url, token="wrong") as stranger:
        for path in ("/", "/?token=wrong-é", "/api/status", "/api/labels", "/openapi.json", "/static/main.js"):
            assert stranger.get(path).status_code == 401
        entry = stranger.get(f"/?q=red&token={TOKEN}")
        assert entry.headers["location"] == "/?q=red" and re.search("HttpOnly; Max-Age", entry.headers["set-cookie"])
        assert stranger.get("/api/status").is_success
        assert stranger.post("/api/index", headers={"Origin": "http://other.example"}).status_code == 403


def test_the_page_is_up_before_the_encoder(tmp_path, encoder):
    (tmp_path / "videos").mkdir()
    loaded = threading.Event()
    with serving(tmp_path, encoder, prepare=lambda _: loaded.wait(), wait=False) as client:
        assert client.get("/").is_success and client.get("/api/status").json()["indexing"]["state"] == "loading"
        assert client.get("/api/search?q=red").status_code == 503
        loaded.set()
        assert until(lambda: client.get("/api/search?q=red").is_success)


def test_videos_may_come_go_be_broken_and_have_any_name(tmp_path, encoder):
    red = write_scenes(tmp_path / "videos" / "red.mp4", [("grey", 3), ("red", 3)])
    (tmp_path / "videos" / "broken.mp4").write_text("no video")
    with serving(tmp_path, encoder) as client:
        assert "broken.mp4" in client.get("/api/status").json()["indexing"]["problems"][0]
        video = best(client, "red")["video_id"]
        write_scenes(tmp_path / "blue.mp4", [("blue", 3), ("grey", 3)]).rename(red.with_name(os.fsdecode(b"-\xe9.mp4")))
        red.unlink()
        gone = client.get(f"/api/videos/{video}/media")
        assert gone.status_code == 410 and "red.mp4 has gone" in gone.json()["detail"]
        until(lambda: [video["path"] for video in client.get("/api/videos").json()] == ["-\\xe9.mp4"])
        client.post("/api/labels", json=label_for(client, start=0, end=3)).raise_for_status()
        assert client.get("/api/labels").json()["labels"][0]["video_id"] == best(client, "blue")["video_id"]


@pytest.mark.parametrize("backend, platforms", [("tpu", "cpu"), ("gpu", "unchanged")])
def test_training_leaves_a_tpu_to_the_server_and_a_failure_ends_with_its_cause(
    client, labels, monkeypatch, backend, platforms
):
    """A stand-in for the trainer fails, with the platforms that it was given as its message."""
    trainer = 'import os; print(\'{"state": "failed", "message": "%s"}\' % os.environ["JAX_PLATFORMS"])'
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start([sys.executable, "-c", trainer], **options))
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    monkeypatch.setenv("JAX_PLATFORMS", "unchanged")
    labels.write_text("video,start,end,query\nday1/cam.mp4,1,2,x\nday2/cam.avi,1,2,x\nother.mp4,1,2,x\n")
    client.post("/api/training").raise_for_status()
    until(lambda: client.get("/api/status").json()["training"]["state"] != "running")
    assert client.get("/api/status").json()["training"]["message"] == platforms
    client.post("/api/labels", json=label_for(client))
    assert client.get("/api/status").json()["training"]["state"] == "idle"


def test_mistakes_on_the_command_line_get_one_message(caem, tmp_path, write, monkeypatch):
    (videos := tmp_path / "videos").mkdir()
    flags = ["serve", f"--videos={videos}", f"--index={tmp_path / 'index'}", f"--encoder={videos}", "--port=0"]
    labels = f"--labels={tmp_path / 'l.csv'}"
    with listen("127.0.0.1", 0) as taken:
        assert "is in use" in caem(*flags, labels, f"--port={taken.getsockname()[1]}", status=2).err
    assert "never written to" in caem(*flags, f"--labels={videos / 'l.csv'}", status=2).err
    assert "not a table of labels" in caem(*flags, f"--labels={write('x.csv', 'a,b')}", status=2).err
    rivals = f"--labels={write('x.csv', 'video,start,end,label,description' + chr(10) + 'a,1,2,sits,check')}"
    assert "'label' and 'description'" in caem(*flags, rivals, status=2).err
    assert "has no model.safetensors" in caem(*flags, rivals, "--fields=query=label", status=2).err
    monkeypatch.chdir(videos)
    assert f"Labels go to {tmp_path / 'videos-moments.csv'}" in caem(*flags, "--videos=.", status=2).err
    monkeypatch.setenv("CAEM_TOKEN", "short")
    assert "CAEM_TOKEN must hold" in caem(*flags, labels, status=2).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs the 'web' extra" in caem(*flags, labels, status=2).err


@pytest.mark.slow
def test_a_kill_loses_no_saved_label(shared, encoder, tmp_path):
    flags = [f"--videos={shared[0] / 'videos'}", f"--encoder={encoder}", f"--index={tmp_path / 'index'}", "--port=0"]
    command = [sys.executable, "-m", "caem_jax.main", "serve", *flags, f"--labels={tmp_path / 'l.csv'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = client_of(*re.search(r"(http\S+)\?token=(\S+)", server.stdout.readline()).groups())
            until(lambda: client.get("/api/status").json()["indexing"]["state"] == "ready")
            # Only this test has a server that the command started, whose own messages spell flags.
            assert "Write `after` as" in client.get("/api/search", params={"q": "red", "after": "soon"}).text
            label, confirmed = label_for(client), []

            def save(query):
                client.post("/api/labels", json=label | {"query": query}).raise_for_status()
                confirmed.append(query)

            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                saves = [pool.submit(save, f"label {number}") for number in range(300)]
                until(lambda: len(confirmed) > 10)
                server.send_signal(signal.SIGKILL)
        finally:
            server.kill()
    assert any(save.exception() for save in saves)
    assert set(confirmed) <= {query.sentence for query in read_annotations(tmp_path / "l.csv").queries}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as one model. While `server.fault` is set, its weights fail or are cut."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        name, commit, folder = self.path.partition("?")[0].rpartition("/")[2], "a" * 40, self.server.folder
        listing = {"id": "made/up", "sha": commit, "siblings": [{"rfilename": file.name} for file in folder.iterdir()]}
        content = (folder / name).read_bytes() if (folder / name).is_file() else json.dumps(listing).encode()
        fault = self.server.fault if name == "model.safetensors" and self.command == "GET" else None
        self.send_response(403 if fault == "fails" else 200)
        self.server.faults.add(fault)
        checksum = hashlib.sha256(content).hexdigest()
        for header in {"Content-Length": len(content), "ETag": f'"{checksum}"', "X-Repo-Commit": commit}.items():
            self.send_header(*header)
        self.end_headers()
        return content[:100] if fault == "is cut" else content

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_first_download_that_fails_or_is_cut_is_explained_and_made_again(shared, encoder, tmp_path):
    flags = [f"--videos={shared[0] / 'videos'}", "--encoder=made/up", f"--labels={tmp_path / 'l.csv'}", "--port=0"]
    command = [sys.executable, "-m", "caem_jax.main", "serve", *flags]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.faults = pathlib.Path(encoder), set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        own |= {"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own
        for hub.fault in ("fails", "is cut"):
            ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
            assert ended.returncode == 2 and "Could not download made/up" in ended.stderr
            assert hub.fault in hub.faults and "Traceback" not in ended.stderr
        hub.fault = None
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                client = client_of(*re.search(r"(http\S+)\?token=(\S+)", server.stdout.readline()).groups())
                until(lambda: client.get("/api/status").json()["indexing"]["state"] == "ready")
                assert best(client, "red")["video"] == "day1/cam.mp4"
            finally:
                server.kill()
                hub.shutdown()


def test_labels_leave_as_a_timeline(tmp_path, encoder):
    otio = pytest.importorskip("opentimelineio")
    write_videos(tmp_path / "videos")
    (tmp_path / "moments.csv").write_text("video,start,end,query\nother.mp4,4,9.5,<blue>\ngone.mp4,1,2,lost\n")
    with serving(tmp_path, encoder) as client:
        (clip,) = otio.adapters.read_from_string(client.get("/api/labels/timeline").text).find_clips()
    span = clip.source_range
    assert (clip.name, span.start_time.to_seconds(), span.duration.to_seconds()) == ("<blue>", 4, 5.5)


def test_every_route_answers_where_no_name_is_utf_8(tmp_path, encoder):
    name = os.fsdecode(b"caf\xe9")
    (videos := tmp_path / name / "videos").mkdir(parents=True)
    for copy in ("", "2"):
        shutil.copy(
            write_scenes(tmp_path / "a.avi", [("grey", 3), ("red", 3)], codec="mpeg4"), videos / f"{name}{copy}.avi"
        )
    (videos / f"{name}.mp4").write_text("no video")
    (tmp_path / name / "moments.csv.caem" / "model_1").mkdir(parents=True)
    (tmp_path / name / "moments.csv.caem" / "model_1" / "comparison.json").write_text("{")
    with serving(tmp_path / name, encoder) as client:
        result = best(client, "red")
        assert (result["video"], result["copies"]) == ("caf\\xe9.avi", ["caf\\xe92.avi"])
        assert client.post("/api/labels", json=label_for(client, start=3)).json()["video"] == result["video"]
        routes = [
            f"videos/{result['video_id']}{part}" for part in ("", "/curve", "/words", "/thumbnail", "/media", "/clip")
        ]
        for route in (*routes, "status", "answer", "videos", "labels", "models", "timeline", "labels/timeline"):
            assert client.get(f"/api/{route}?q=red&start=1&end=2").status_code == 200, route
        assert "caf\\xe9.mp4" in client.get("/api/status").json()["indexing"]["problems"][0]


@pytest.mark.parametrize("huge", ["1e300", "1.7e308", "9" * 30])
def test_a_huge_number_gets_an_answer_or_a_message(client, labels, huge):
    video = f"/api/videos/{best(client, 'red')['video_id']}"
    for route in ("/api/answer", "/api/timeline", f"{video}/curve", f"{video}/thumbnail", f"{video}/clip"):
        for name in ("length", "top_k", "at", "start", "end", "rank"):
            answer = client.get(route, params={"q": "red", "start": 19, "end": 20} | {name: huge})
            assert answer.status_code in (200, 400, 422), (route, name)
    labels.write_text(before := "video,start_ms,end_ms,query\ngone.mp4,1000,2000,x\n")
    (label,) = client.get("/api/labels").json()["labels"]
    assert client.patch(f"/api/labels/{label['id']}", json={"end": float(huge)}).status_code in (400, 422)
    assert labels.read_text() == before


def test_a_timeline_holds_the_results_that_it_is_given(client):
    otio = pytest.importorskip("opentimelineio")
    results = [best(client, "blue") | {"start": 1, "end": 1e308}, best(client, "red") | {"video": "renamed.mp4"}]
    timeline = otio.adapters.read_from_string(client.post("/api/timeline", json={"q": "x", "results": results}).text)
    clips = [(clip.media_reference.target_url, clip.source_range) for clip in timeline.tracks[0]]
    spans = [
        (url.rpartition("/videos/")[2], *(t.to_seconds() for t in (span.start_time, span.duration)))
        for url, span in clips
    ]
    assert spans == [("other.mp4", 1, 9), ("day1/cam.mp4", 11, 3)]


def test_notes_are_about_the_narrowed_videos_and_outlast_subtitles(tmp_path, encoder, monkeypatch):
    use_bag_of_words(monkeypatch)
    videos = write_videos(tmp_path / "videos")
    write_srt(videos / "day1" / "cam.srt", LECTURE)
    write_srt(videos / "other.srt", [(1, 3, "good morning")])
    with serving(tmp_path, encoder) as client:

        def notes(**asked):
            return client.get("/api/answer", params=asked).json()["notes"]

        until(lambda: notes(q='"good morning"') == [])
        assert notes(q='"good morning"', include="day1") == [ONLY_SAID]
        assert UNKNOWN_WORDS in notes(q="4471")
