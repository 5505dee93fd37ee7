"""How a query is read for the zero-shot rule."""

import numpy as np
import pytest

from caem_jax import EncodedSentences, SentenceEncoder
from caem_jax.encoders.queries import QueryReader

AXES = ["dog", "grass", "runs", "something"]


class Counting(SentenceEncoder):
    """A sentence's vector counts its words."""

    match_level = 0.1
    wording = "photo of {}."

    def __init__(self):
        self.met = []

    def encode(self, sentences):
        self.met += sentences
        vectors = np.array([[*map(text.count, AXES), 1] for text in sentences], np.float32)
        return EncodedSentences(vectors[:, None], np.ones((len(vectors), 1), bool), vectors)


@pytest.mark.parametrize(
    "query",
    [
        "a dog runs on the grass",
        "Dog runs on grass.",
        "THE DOG RUNS, on a grass!",
        " “dog runs on grass” ",
        "ｄｏｇ-runs/on…grass 🐕",
    ],
)
def test_case_articles_and_punctuation_never_reach_the_encoder(query):
    encoder = Counting()
    (read,) = QueryReader(encoder).read([query])
    assert encoder.met[0] == "photo of dog runs on grass." and read.things == ("dog", "runs", "grass")


@pytest.mark.parametrize(
    ("query", "worded"), [("The", "the"), ("दाल पक रही है।", "दाल पक रही है"), ("a {0} x-ray", "0 x ray")]
)
def test_other_words_stay_whole(query, worded):
    encoder = Counting()
    QueryReader(encoder).read([query])
    assert encoder.met[0] == f"photo of {worded}."


def test_either_apostrophe_gives_the_same_words():
    encoder = Counting()
    straight, curly = QueryReader(encoder).read(["a dog's grass", "a dog’s grass"])
    assert encoder.met[0] == encoder.met[1] and straight.things == curly.things == ("dog", "grass")


def test_each_thing_is_encoded_alone_and_left_out_but_only_when_asked_and_once():
    encoder = Counting()
    (read,) = QueryReader(encoder).read(["a dog and a dog on grass"])
    encoder.met.clear()
    assert read.counterfactuals().shape == read.counterfactuals().shape == (2, 2, 5)
    assert encoder.met == [f"photo of {words}." for words in ("dog", "grass", "and on grass", "dog and dog on")]


def test_an_encoder_without_a_wording_gets_the_query_as_it_is():
    encoder = Counting()
    encoder.wording = None
    (read,) = QueryReader(encoder).read(["The dog runs."])
    assert encoder.met[0] == "The dog runs." and (read.things, read.level) == ((), 0.1)
