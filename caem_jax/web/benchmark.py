"""Times a real `caem serve` over an index of made-up rows: at rest, under many clients, training and indexing.

    python -m caem_jax.web.benchmark --video=any.mp4 --hours=100

The video is what gets indexed in the last phase, so it should last a minute or more. All files are temporary.
"""

import argparse
import concurrent.futures
import contextlib
import csv
import http.client
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from caem_jax import files
from caem_jax.encoders.pretrained import DEFAULT_ENCODER
from caem_jax.errors import CaemError
from caem_jax.search.index.synthetic import make_up_index

MINUTES_EACH = 10
RESULTS = 12  # as on the page
SEARCHES = 15
LABELS = 10_000
CLIENTS = 16
TURNS = 4


class Client:
    """Calls the server's JSON API."""

    def __init__(self, port: int, token: str) -> None:
        self._port = port
        self._numbers = itertools.count()
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}

    def call(self, method: str, path: str, body: Any = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=300)) as connection:
            connection.request(method, f"/api/{path}", body and json.dumps(body), self._headers)
            answer = connection.getresponse()
            content = answer.read()
        if answer.status >= 400:
            raise CaemError(f"{method} {path} gave {answer.status}: {content.decode()}")
        return json.loads(content) if answer.getheader("Content-Type") == "application/json" else content

    def search(self) -> tuple[str, list[dict[str, Any]]]:
        """Each sentence is new, so that no cache answers it."""
        query = f"car number {next(self._numbers)} turns left"
        return query, self.call("GET", f"search?top_k={RESULTS}&q={urllib.parse.quote(query)}")

    def wait_until(self, part: str, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        while not condition(status := self.call("GET", "status")[part]):
            if status["state"] == "failed":
                raise CaemError(f"The server's {part} failed: {status}")
            time.sleep(0.2)
        return status


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _show(name: str, times: list[float]) -> None:
    figures = f"median {statistics.median(times):.2f} s, slowest {max(times):.2f} s" if times else "over too soon"
    print(f"{name}: {figures} (n = {len(times)}, load {os.getloadavg()[0]:.1f})", flush=True)


def _searches_while(client: Client, part: str, state: str, pause: float) -> list[float]:
    times: list[float] = []
    while len(times) < 2 * SEARCHES and client.call("GET", "status")[part]["state"] == state:
        times.append(_seconds(client.search))
        time.sleep(pause)
    return times


def many_clients(client: Client, labels: files.Path) -> None:
    def search_and_label(_: int) -> str:
        query, (best, *_others) = client.search()
        client.call("POST", "labels", {key: best[key] for key in ("video_id", "start", "end")} | {"query": query})
        return query

    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        turns = [pool.submit(search_and_label, turn) for turn in range(CLIENTS * TURNS)]
    sent = {turn.result() for turn in turns if not turn.exception()}
    lost = sent - {row["query"] for row in csv.DictReader(labels.read_text().splitlines())}
    print(
        f"{CLIENTS} clients: {len(turns)} searches and labels in {time.perf_counter() - began:.1f} s, "
        f"{len(turns) - len(sent)} errors, {len(lost)} labels lost",
        flush=True,
    )


def many_labels(client: Client, labels: files.Path) -> None:
    videos = client.call("GET", "videos")
    before = labels.read_text()
    rows = (f"{videos[n % len(videos)]['path']},{n % 500}.25,{n % 500 + 3}.5,label number {n}\n" for n in range(LABELS))
    files.write_text(labels, before + "".join(rows))
    client.call("GET", "labels")
    new = [{"video_id": videos[0]["id"], "start": n, "end": n + 2, "query": "one more"} for n in range(SEARCHES)]
    _show(f"A save among {LABELS:,} labels", [_seconds(partial(client.call, "POST", "labels", each)) for each in new])
    files.write_text(labels, before)


def while_training(client: Client) -> None:
    client.call("POST", "training")
    _show("A search while training", _searches_while(client, "training", "running", pause=1.5))
    print(f"  The training's last message: {client.call('GET', 'status')['training']['message']}")
    client.call("DELETE", "training")


def while_indexing(client: Client, video: str, folder: files.Path) -> None:
    name = "real" + os.path.splitext(video)[1]
    shutil.copy(video, folder / name)
    client.call("POST", "index")
    client.wait_until("indexing", lambda status: status["current"] or status["state"] == "ready")
    _show("A search while indexing", _searches_while(client, "indexing", "indexing", pause=0.5))
    client.wait_until("indexing", lambda status: status["state"] == "ready")
    real = next(video for video in client.call("GET", "videos") if video["path"] == name)
    paths = [f"videos/{real['id']}/thumbnail?at={n * real['duration'] / RESULTS}" for n in range(RESULTS)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:  # as many connections as a browser opens
        times = [_seconds(lambda: list(pool.map(client.call, ["GET"] * RESULTS, paths))) for _ in range(5)]
    _show(f"{RESULTS} thumbnails of the video", times)


@contextlib.contextmanager
def _server(root: files.Path) -> Iterator[Client]:
    flags = [f"--videos={root / 'videos'}", f"--index={root / 'index'}", f"--labels={root / 'labels.csv'}", "--port=0"]
    command = [sys.executable, "-m", "caem_jax.main", "serve", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r":(\d+)/\?token=(\S+)", next(server.stdout or iter(()), ""))
            if not address:
                raise CaemError("The server did not start.")
            client = Client(int(address[1]), address[2])
            client.call("GET", "status")
            print(f"The page is up after {time.perf_counter() - began:.1f} s", flush=True)
            client.wait_until("indexing", lambda status: status["state"] == "ready")
            print(f"It can search after {time.perf_counter() - began:.1f} s", flush=True)
            yield client
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--video", required=True)
    parser.add_argument("--hours", type=float, default=100)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = files.absolute(temporary)
        videos = round(args.hours * 60 / MINUTES_EACH)
        make_up_index(root / "videos", root / "index", args.encoder, videos, MINUTES_EACH * 60)
        print(f"{args.hours:g} hours of made-up rows in {videos:,} videos", flush=True)
        with _server(root) as client:
            _show("A search", [_seconds(client.search) for _ in range(SEARCHES)])
            many_clients(client, root / "labels.csv")
            many_labels(client, root / "labels.csv")
            while_training(client)
            while_indexing(client, args.video, root / "videos")


if __name__ == "__main__":
    main()
