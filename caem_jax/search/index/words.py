"""Exact words: the one form in which text and queries are compared, and where a phrase is said among cues.

An index holds text in this form, so a change to it needs a step in `catalogue.py`.
"""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Sequence

import regex

NEAR_SECONDS = 30.0  # the most that may lie between the phrases of one query
_LONGEST_PAUSE = 10.0  # seconds, within a phrase
# Marks that people leave out when they type: accents, the vowels of Hebrew, Arabic and Syriac, and the nukta.
# Others make the word, as do the vowel signs of Hindi and Thai, the voicing of kana, and the marks of й, ў and ї.
_OPTIONAL = regex.compile(
    r"(?V1)(?!(?<=[иу])\u0306|(?<=\u0456)\u0308)"
    r"[[\p{M}&&[\u0300-\u036f\u0590-\u074f]]\p{ccc=Nukta}\p{Default_Ignorable_Code_Point}\u0640]"
)
# Letters that Unicode does not take apart, and those that Arabic and Persian keyboards give differently.
_PLAIN = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
    | {"\u0671": "\u0627", "\u0649": "\u064a", "\u06cc": "\u064a", "\u06a9": "\u0643"}
)
_OTHER_DIGIT = regex.compile(r"[^\D0-9]")
# In scripts without spaces each sign stands alone, so that a word of theirs is found as a phrase.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\u30fc]"
_HANGUL = regex.compile(r"\p{Hangul}")
_WORD = regex.compile(rf"(?V1){_UNSPACED}\p{{M}}*|\p{{Hangul}}+|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}--\p{{Hangul}}]+")

Place = tuple[float, float]


def normalised(text: str) -> str:
    """The words of each line, with one space between them."""
    apart = unicodedata.normalize("NFKD", text.replace("™", "")).casefold()
    plain = unicodedata.normalize("NFC", _OPTIONAL.sub("", apart)).translate(_PLAIN)
    plain = _OTHER_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], digit[0])), plain)
    return "\n".join(" ".join(_WORD.findall(line)) for line in plain.split("\n"))


def takes_particles(phrase: str) -> bool:
    """Korean joins them to the word, so there a phrase may end within one."""
    return bool(_HANGUL.match(phrase[-1]))


def places(phrases: Sequence[str], lines: str, times: Sequence[Sequence[float]]) -> list[Place]:
    """Where each phrase is said close to all the others. `lines` has one for each cue, and both are `normalised`."""
    said = [sorted(_places_of(phrase, lines, times)) for phrase in phrases]
    return [place for own in said for place in own if all(_is_near(place, other) for other in said)]


def _places_of(phrase: str, lines: str, times: Sequence[Sequence[float]]) -> Iterator[Place]:
    ending = "" if takes_particles(phrase) else r"(?!\S)"
    first = 0
    counted_to = 0
    for hit in regex.finditer(r"(?<!\S)" + r"\s+".join(map(regex.escape, phrase.split())) + ending, lines):
        first += lines.count("\n", counted_to, hit.start())
        counted_to = hit.start()
        cues = times[first : first + hit[0].count("\n") + 1]
        if all(start - end <= _LONGEST_PAUSE for (_, end), (start, _) in itertools.pairwise(cues)):
            yield cues[0][0], max(end for _, end in cues)


def _is_near(place: Place, others: Sequence[Place]) -> bool:
    after = bisect.bisect_left(others, place)
    neighbours = others[max(after - 1, 0) : after + 1]
    return any(max(start - place[1], place[0] - end) <= NEAR_SECONDS for start, end in neighbours)
