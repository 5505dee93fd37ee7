"""Subtitle files, and stand-ins for the two models of speech whose answers can be worked out by hand."""

import re
import zlib

import numpy as np

from caem_jax.encoders import extractor
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError

LECTURE = [
    (1, 4, "Welcome, everybody, to this week's lecture on the living world."),
    (4, 9, "Leaves turn sunlight and water into sugar, which feeds the plant."),
    (9, 12, "Professor Okonkwo measured 4471 of them during her long and"),
    (12, 15, "rainy summer in the café gardens of the old town by the sea."),
]


class BagOfWords(SentenceEncoder):
    """Two sentences' cosine is about the share of words that they have in common."""

    width = 256

    def __init__(self, model, revision=None, dtype=None):
        if model == "absent":
            raise CaemError("Could not download absent.")
        self.description = {"model": model, "revision": "0" * 40}
        BagOfWords.opened += 1

    def sentence_vectors(self, sentences):
        BagOfWords.encoded += sentences
        vectors = np.zeros((len(sentences), self.width), np.float32)
        for vector, sentence in zip(vectors, sentences, strict=True):
            for word in re.findall(r"\w+", sentence.lower()):
                vector += np.random.default_rng(zlib.crc32(word.encode())).standard_normal(self.width)
        return vectors

    def encode(self, sentences):
        return EncodedSentences(
            np.zeros((len(sentences), 0, 1)),
            np.zeros((len(sentences), 0), bool),
            self.sentence_vectors(list(sentences)),
        )


def use_bag_of_words(monkeypatch):
    BagOfWords.opened, BagOfWords.encoded = 0, []
    monkeypatch.setattr(extractor, "load_text_encoder", BagOfWords)


def use_transcriber(monkeypatch):
    """It hears one of the lecture's cues in each window. The list that is returned gains each call's name and start."""
    calls = []

    class Transcriber:
        def __init__(self, name, language):
            if name == "absent":
                raise CaemError("Could not download absent.")
            self.name = name

        def transcribe(self, file, start):
            calls.append((self.name, start))
            yield from (([cue], cue[1]) for cue in LECTURE if cue[0] >= start and "music." not in str(file))

    monkeypatch.setattr("caem_jax.search.speech.transcriber.Transcriber", Transcriber)
    return calls


def write_srt(path, cues):
    def clock(seconds):
        return f"00:{seconds // 60:02.0f}:{seconds % 60:06.3f}".replace(".", ",")

    path.write_text("".join(f"{n}\n{clock(a)} --> {clock(b)}\n{text}\n\n" for n, (a, b, text) in enumerate(cues, 1)))
    return path
