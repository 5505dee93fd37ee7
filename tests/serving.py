"""A real server on a free loopback port, in a thread of the test's process."""

import contextlib
import threading
import time

import httpx
import uvicorn
from made_up_videos import write_scenes

from caem_jax import __version__
from caem_jax.search.library import VideoLibrary
from caem_jax.web.server import listen, make_app
from caem_jax.web.service import Service

TOKEN = "a-token-for-tests-only"


def write_videos(folder):
    """Red is at 11 to 14 s of an MP4 file, green at 0 to 5 s of an AVI file, and blue at 4 to 10 s of another MP4."""
    write_scenes(folder / "day1" / "cam.mp4", [("grey", 11), ("red", 3), ("grey", 6)], sound="aac")
    write_scenes(folder / "day2" / "cam.avi", [("green", 5), ("grey", 9)], codec="mpeg4")
    write_scenes(folder / "other.mp4", [("grey", 4), ("blue", 6)])
    return folder


def write_labelled_videos(folder, labels, count):
    """Each video has a red and a blue scene, and each scene has its label."""
    rows = ["video,start,end,query"]
    for n in range(count):
        lead = 2 + n % 5
        write_scenes(folder / f"{n}.mp4", [("grey", lead), ("red", 3), ("grey", 2 + n // 5), ("blue", 4), ("grey", 2)])
        rows += [f"{n}.mp4,{lead},{lead + 3},red", f"{n}.mp4,{lead + 5 + n // 5},{lead + 9 + n // 5},blue"]
    labels.write_text("\n".join(rows) + "\n")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def client_of(address, token=TOKEN):
    return httpx.Client(base_url=address, trust_env=False, timeout=120, headers={"Authorization": f"Bearer {token}"})


def rescan(client):
    client.post("/api/index").raise_for_status()
    until(lambda: client.get("/api/status").json()["indexing"]["state"] == "ready")


@contextlib.contextmanager
def serving(root, encoder, *, prepare=lambda library: None, wait=True):
    """Serves root/videos with root/moments.csv, and yields a client. `prepare` gets the library once it is open."""

    def open_library():
        prepare(library := VideoLibrary(root / "videos", encoder=encoder, index=root / "index"))
        return library

    service = Service(root / "videos", root / "moments.csv", open_library)
    server = uvicorn.Server(
        uvicorn.Config(make_app(service, TOKEN, __version__), log_config=None, timeout_graceful_shutdown=1)
    )
    with listen("127.0.0.1", 0) as listener, client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        service.start()
        try:
            until(lambda: not wait or service.failure or service.status().indexing.state == "ready")
            assert service.failure is None
            yield client
        finally:
            server.should_exit = True
            thread.join()
