"""The TFDS builder: one ArrayRecord record a video, with its queries. The only module that imports TFDS."""

import collections
import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format, message
from tensorflow_datasets.core.decode import DeserializeMethod
from tensorflow_datasets.proto import tf_example_pb2

from caem_jax import files
from caem_jax.data.corpus import Corpus
from caem_jax.data.pooling import Sums, running_sums
from caem_jax.errors import CaemError
from caem_jax.readers.annotations import Query
from caem_jax.readers.stores import is_damage

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1.0.0"
SHARD_BYTES = 128 << 20
_NAMED = ("charades_cd", "anet_cd", "charades_cg", "anet_cg")  # All others share one name.
_WRITTEN_LAST = "dataset_info.json"  # A folder that has it is whole.


class _OfflineInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Every new builder would otherwise ask Google Storage for its metadata."""


def _by_video(queries: list[Query]) -> dict[str, list[Query]]:
    grouped = collections.defaultdict(list)
    for query in queries:
        grouped[query.video].append(query)
    return grouped


def _name(corpus: Corpus) -> str:
    """Of the data set, and so of its folder."""
    benchmark = corpus.settings.benchmark_part.name
    return f"caem_{benchmark if benchmark in _NAMED else 'custom'}"


class CorpusBuilder(tfds.core.dataset_builder.FileReaderBuilder):
    """Writes queries and running sums of features. The config's name is a fingerprint of the sources."""

    VERSION = tfds.core.Version(FORMAT_VERSION)

    def __init__(self, corpus: Corpus, data_dir: files.PathLike | None = None) -> None:
        self.name = _name(corpus)
        self._corpus = corpus
        self._is_rated = any(query.saliency for query in corpus.queries())
        videos = {split: list(_by_video(queries)) for split, queries in corpus.splits.items()}
        config = tfds.core.BuilderConfig(
            name="sources_" + files.digest([corpus.fingerprints(), corpus.settings.center, videos])
        )
        super().__init__(data_dir=data_dir or files.data_dir(), config=config, file_format="array_record")

    def _create_builder_config(self, builder_config: Any, version: Any = None) -> Any:
        """TFDS would warn of every config that the class does not list."""
        return builder_config

    def _info(self) -> tfds.core.DatasetInfo:
        def matrix(width: int) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=(None, width), dtype=np.float32, encoding="bytes")

        features = {
            "video": tfds.features.Text(),
            "duration": np.float32,
            "running_sums": matrix(self._corpus.scan.width),
            "sentences": tfds.features.Sequence(tfds.features.Text()),
            "moments": matrix(2),
        }
        if self._is_rated:
            features["saliency"] = tfds.features.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes")
        title = self._corpus.settings.benchmark.title
        return _OfflineInfo(
            builder=self,
            description=f"Temporal sentence grounding on {title}, with {self._corpus.features.name}.",
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        """As TFDS's ShardBasedBuilder, which fails if the user has no name, as in many containers."""
        writer = tfds.core.ExampleWriter(self.info.file_format)
        splits = []
        for split, queries in self._corpus.splits.items():
            template = tfds.core.ShardedFileTemplate(
                data_dir=self.data_path, dataset_name=self.name, split=split, filetype_suffix="array_record"
            )
            shards = self._shards(queries)
            paths = template.sharded_filepaths(len(shards))
            for path, videos in zip(paths, shards, strict=True):
                writer.write(path, enumerate(map(self._record, videos)))
            splits.append(tfds.core.SplitInfo(split, list(map(len, shards)), sum(map(files.size, paths)), template))
        self.info.set_splits(tfds.core.SplitDict(splits))

    def _shards(self, queries: list[Query]) -> list[list[list[Query]]]:
        """For each shard, the queries of each of its videos."""
        scan = self._corpus.scan
        shards = collections.defaultdict(list)
        written = 0
        for video, own in _by_video(queries).items():
            shards[written // SHARD_BYTES].append(own)
            written += 4 * scan.width * (scan.rows[video] + 1)
        return list(shards.values())

    def _record(self, queries: list[Query]) -> bytes:
        rows = self._corpus.features.read(queries[0].video)
        record: dict[str, Any] = {
            "video": queries[0].video,
            "duration": queries[0].duration,
            "running_sums": running_sums(rows, self._corpus.settings.center),
            "sentences": [query.sentence for query in queries],
            "moments": np.array([q.windows[0] if q.windows else (np.nan, np.nan) for q in queries], np.float32),
        }
        if self._is_rated:
            record["saliency"] = np.full((len(queries), max(query.clips for query in queries)), np.nan, np.float32)
            for row, query in zip(record["saliency"], queries, strict=True):
                if query.saliency:
                    row[: query.clips] = query.clip_ratings().mean(axis=1)
        return self.info.features.serialize_example(record)


def _build(builder: CorpusBuilder) -> None:
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints its progress there.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def _build_and_upload(corpus: Corpus, folder: files.Path) -> None:
    """ArrayRecord reads from a bucket, but cannot write to one."""
    with tempfile.TemporaryDirectory(prefix="caem_") as scratch:
        builder = CorpusBuilder(corpus, scratch)
        _build(builder)
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(builder.data_path.iterdir(), key=lambda path: path.name == _WRITTEN_LAST):
            path.copy(folder / path.name, overwrite=True)


@contextlib.contextmanager
def _reading(folder: files.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_damage(error) or isinstance(error, FileNotFoundError | json_format.Error | message.Error)):
            raise
        raise CaemError(
            f"The prepared data in {folder} is damaged ({str(error)[:200]}). Delete that folder, and run again."
        ) from error


def prepare(corpus: Corpus) -> files.Path:
    """Builds the data set unless these very sources have been built, and returns its folder."""
    with _reading(files.data_dir() / _name(corpus)):  # A new builder reads what it finds there.
        folder = files.Path(CorpusBuilder(corpus).data_dir)
    with files.locked(folder.parent.with_name(f".{folder.parent.name}.lock")):
        if not (folder / _WRITTEN_LAST).exists():
            logger.info("Preparing %s videos in %s", f"{len(corpus.scan.rows):,}", folder)
            for leftover in folder.parent.glob("incomplete.*"):
                leftover.rmtree()
            try:
                if files.is_remote(folder):
                    _build_and_upload(corpus, folder)
                else:
                    folder.parent.mkdir(exist_ok=True)
                    sources = [*corpus.features.paths, *(file.path for file in corpus.files.values())]
                    files.restrict_permissions_like(sources, folder.parent)
                    _build(CorpusBuilder(corpus))
            except RuntimeError as error:
                variable = "TMPDIR, where it is built first" if files.is_remote(folder) else "TFDS_DATA_DIR"
                raise CaemError(f"Could not write {folder} ({error}). Free some space, or set {variable}.") from error
    return folder


def open_prepared(corpus: Corpus) -> Callable[[str], Sums]:
    """A function from a video's id to its running sums."""
    folder = prepare(corpus)
    places = {
        video: (split, index)
        for split, queries in corpus.splits.items()
        for index, video in enumerate(_by_video(queries))
    }

    with _reading(folder):
        records = tfds.builder_from_directory(folder).as_data_source(deserialize_method=DeserializeMethod.RAW_BYTES)

    def read(video: str) -> Sums:
        split, index = places[video]
        with _reading(folder):
            # Only this field is decoded, which is several times faster than TFDS decoding them all.
            sums = tf_example_pb2.Example.FromString(records[split][index]).features.feature["running_sums"]
            shape = (corpus.scan.rows[video] + 1, corpus.scan.width)
            return np.frombuffer(sums.bytes_list.value[0], np.float32).reshape(shape)

    return read
