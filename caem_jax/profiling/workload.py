"""Made-up inputs of a benchmark's usual sizes, through the real host pipeline."""

import numpy as np
from ml_collections import ConfigDict

from caem_jax.data.annotations import Query
from caem_jax.data.sums import running_sums
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.inputs.assembly import batch_settings, video_store
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.storage.model_folder import Sizes

VIDEOS = 32
WORD_WIDTH = 300


def usual_sizes(config: ConfigDict) -> dict[str, int]:
    """ActivityNet's 18 words are the bucket that its average query needs."""
    if config.data.benchmark.startswith("anet"):
        return {"feature_width": 500, "words": 18, "rows": 450, "word_classes": 10_728}
    return {"feature_width": 1024, "words": 11, "rows": 48, "word_classes": 1290}


def made_up_batches(
    config: ConfigDict, feature_width: int, words: int, rows: int, word_classes: int
) -> tuple[Sizes, TrainBatches]:
    random = np.random.default_rng(0)
    sizes = Sizes(feature_width, WORD_WIDTH, config.model.word_classes or word_classes)
    sums = {
        str(video): running_sums(random.standard_normal((rows, feature_width), np.float32), False)
        for video in range(VIDEOS)
    }
    vocabulary = Vocabulary([f"w{n}" for n in range(500)], random.standard_normal((500, WORD_WIDTH), np.float32))
    queries = []
    for index in range(max(1024, config.train.batch_size)):
        # A quarter are long events, and half start early enough for the release's rule.
        length = random.uniform(0.5, 0.9) if index % 4 == 0 else random.uniform(0.1, 0.4)
        start = random.uniform(0, 0.1 if index % 2 else 1 - length)
        sentence = " ".join(random.choice(vocabulary.words[:500], words))
        queries.append(Query(index, str(index % VIDEOS), sentence, 1.0, ((start, start + length),)))
    sentences = Sentences((query.sentence for query in queries), vocabulary, config.data.max_words)
    return sizes, TrainBatches(
        queries,
        sentences,
        video_store(config, sizes, sums.__getitem__, VIDEOS),
        batch_settings(config, sizes),
    )
