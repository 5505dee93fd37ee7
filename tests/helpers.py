import contextlib
import json
import pathlib
import re
import resource

import h5py
import numpy as np

from caem_jax.config.loading import load_config, read_settings

ROOT = pathlib.Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
BACKBONES = ("", "release", "tan2d", "vslnet", "curves", "detr")

# Four steps an epoch.
TINY = {
    "demo.videos": 32,
    "data.max_words": 32,
    "model.hidden": 16,
    "model.layers": 1,
    "model.heads": 2,
    "model.feed_forward": 16,
    "model.head_hidden": 16,
    "model.embedding": 8,
    "model.clips": 8,
    "train.batch_size": 8,
    "train.epochs": 3,
    "train.log_every": 1,
    "train.checkpoint_seconds": 0,
}


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def example_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def tiny_config(variant="", overrides=None):
    return load_config(f"demo:{variant}", TINY | (overrides or {}))


def tiny_settings(variant="", overrides=None):
    return read_settings(f"demo:{variant}", TINY | (overrides or {}))


def read_json(path):
    return json.loads(pathlib.Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in pathlib.Path(path).read_text().splitlines()]


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def log_without_times(run):
    times = ("examples_per_second", "input_wait_share")
    return [{name: value for name, value in row.items() if name not in times} for row in read_lines(run / "log.jsonl")]


def logged_losses(run):
    return [record["loss"] for record in read_lines(run / "log.jsonl") if record["split"] == "train"]


def predictions_of(run):
    return {path.name: path.read_bytes() for path in (run / "predictions").glob("*.jsonl")}


@contextlib.contextmanager
def room_for(size):
    """A limit on the size of files stands for a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def random_rows(count, width=32, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def own_data(folder, videos=10, width=6):
    """A user's files, made up: the overrides that train on them."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = (
        f"v{n},{1 + part},{4 + 3 * part},a person {verb},10\n"
        for n in range(videos)
        for part, verb in enumerate(("sits", "runs"))
    )
    (folder / "moments.csv").write_text("video,start,end,query,duration\n" + "".join(rows))
    (folder / "vectors.txt").write_text("a 1 0 0\nperson 0 1 0\nsits 0 0 1\n")
    write_hdf5(folder / "features.h5", {f"v{n}": random_rows(20, width, n) for n in range(videos)})
    return {
        "data.annotations": folder / "moments.csv",
        "data.features": folder / "features.h5",
        "data.word_vectors": folder / "vectors.txt",
    }


def untrained_model(variant="", overrides=None):
    """A tiny SavedModel with random weights, for 32-wide features and the words w0 to w9."""
    import jax

    from caem_jax.backbones.build import build_model, param_shapes
    from caem_jax.batch import Sizes
    from caem_jax.storage.model_folder import SavedModel, flat_weights

    settings, sizes, random = tiny_settings(variant, overrides), Sizes(32, 6, 11), np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: 0.3 * random.standard_normal(leaf.shape, np.float32),
        param_shapes(build_model(settings.model, sizes), sizes),
    )
    weights = {name: array + name.endswith("scale") for name, array in flat_weights(params).items()}
    features = {"name": "made up", "width": 32, "longest_video": 1000.0}
    return SavedModel(settings, sizes, weights, [f"w{n}" for n in range(10)], random_rows(10, 6), features)


def mixed_batches(variant="", overrides=None, longest=16):
    """Settings, sizes and made-up batches: videos of 1 to 2,000 rows, long and short events, and long queries too."""
    from caem_jax.batch import Sizes
    from caem_jax.data.pooling import running_sums
    from caem_jax.data.vocabulary import Vocabulary
    from caem_jax.readers.annotations import Query
    from caem_jax.training.data import make_batches

    random = np.random.RandomState(0)  # Its stream is frozen.
    sums = {f"v{n}": running_sums(random.randn(n, 3), False) for n in (1, 5, 48, 63, 300, 2000)}
    vocabulary = Vocabulary([f"w{n}" for n in range(30)], random.randn(30, 4).astype(np.float32), 32)
    queries = []
    for index in range(48):
        windows = tuple(tuple(np.sort(30 * random.rand(2) ** 2).tolist()) for _ in range(1 + index % 2))
        sentence = " ".join(random.choice(vocabulary.words, random.randint(1, 12 if index % 3 else longest + 1)))
        queries.append(Query(index, list(sums)[index % 6], sentence, 30.0, windows))
    settings = tiny_settings(
        variant, {"seed": 3, "tca.probability": 0.8, "train.rarity": 0.5, "model.dropout": 0.2} | (overrides or {})
    )
    sizes = Sizes(feature_width=3, word_width=4, word_classes=20)
    sentences = vocabulary.sentences(query.sentence for query in queries)
    return settings, sizes, make_batches(settings, sizes, queries, sentences, sums.__getitem__, 6)


def text_flags():
    """Each command's flags that take text, such as "export --output"."""
    from caem_jax.main import commands

    every = [(name, flag) for name, each in commands().items() for flag in each.flags]
    return {f"{name} --{flag.name}" for name, flag in every if flag.kind in (str, list) and not flag.choices}
