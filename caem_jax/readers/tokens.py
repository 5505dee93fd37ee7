"""Splits a query into words, as the authors' release does."""

import unicodedata

_AS_SPACES = str.maketrans(dict.fromkeys(',/"-;.&?!()“”–—', " ") | {"’": "'", "\u200b": ""})


def tokenise(sentence: str) -> list[str]:
    return unicodedata.normalize("NFC", sentence).lower().translate(_AS_SPACES).split()
