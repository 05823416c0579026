"""Cuts a document into sentences that join back into it.

A cut falls where the byte-level pre-tokenizer splits anyway, before white space or between
punctuation and a letter, so the sentences' ids are those of the whole document.
"""

import re
from collections.abc import Iterator
from itertools import chain

# Bounds the tokenizer's time and memory on text that has no sentences.
MAX_SENTENCE_CHARACTERS = 10_000

_ABBREVIATIONS = ("[A-Z]", "Mr|Ms|Dr|St|Jr|No|al|vs", r"Mrs|Fig|Gen|Gov|Rep|Sen|e\.g|i\.e", "Prof")
_NOT_ABBREVIATED = "".join(rf"(?<!\b(?:{words})\.)" for words in _ABBREVIATIONS)
# One leading character class lets the matcher skip quickly over everything else.
_BOUNDARY = re.compile(
    rf"""[.!?…。！？\n] (?:
          (?<=[.!?…]) ["'”’)\]]{{0,3}} (?=\n)
        | (?<=[.!?…]) {_NOT_ABBREVIATED} ["'”’)\]]{{0,3}} (?=[ ]+[^a-z\s])
        | (?<=[。！？]) [」』”]? (?=[^\W_])
        | (?<=\S\n) (?![a-z])  # a heading; a line that goes on in lower case is wrapped prose
    )""",
    re.VERBOSE,
)
_UP_TO_LAST_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)


def split_sentences(text: str) -> Iterator[str]:
    cuts = (match.start() if match[0] == "\n" else match.end() for match in _BOUNDARY.finditer(text))
    start = 0
    for end in chain(cuts, [len(text)]):
        while end - start > MAX_SENTENCE_CHARACTERS:
            limit = start + MAX_SENTENCE_CHARACTERS
            words = _UP_TO_LAST_SPACE.match(text, start, limit)
            cut = words.end() if words else limit
            yield text[start:cut]
            start = cut
        if end > start:
            yield text[start:end]
            start = end
