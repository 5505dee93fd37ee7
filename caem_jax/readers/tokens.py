"""Splits a query into words."""

import unicodedata

_AS_SPACES = str.maketrans(dict.fromkeys(',/"-;.&?!()“”–—', " ") | {"’": "'", "\u200b": ""})


def tokenise(sentence: str) -> list[str]:
    """As the authors' release does, which leaves colons and single quotation marks on their words."""
    return unicodedata.normalize("NFC", sentence).lower().translate(_AS_SPACES).split()


def tokenise_plainly(sentence: str) -> list[str]:
    """Every mark and symbol counts as a space, but for an apostrophe inside a word."""
    words = tokenise(sentence)
    spaced = "".join(" " if char != "'" and unicodedata.category(char)[0] in "PS" else char for char in " ".join(words))
    return [bare for word in spaced.split() if (bare := word.strip("'"))] or words


TOKENISERS = {"plain": tokenise_plainly, "release": tokenise}
