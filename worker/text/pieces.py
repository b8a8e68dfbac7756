"""Each token's exact bytes. Text is made from these, never by the tokenizer's own decoder.

That decoder turns part of a character into U+FFFD, and strips a leading space.
"""

import json
import re
from collections.abc import Callable

from tokenizers import Tokenizer

from tokenspool.schemas.errors import SetupError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Pieces:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        """An id below `vocabulary` that the tokenizer lacks has an empty piece."""
        to_bytes = _spelling(json.loads(tokenizer.to_str())["decoder"])
        added = tokenizer.get_added_tokens_decoder()
        self.special = {id for id, token in added.items() if token.special}
        self.spelled = [b""] * vocabulary
        for name, id in tokenizer.get_vocab().items():
            if id < vocabulary:
                self.spelled[id] = name.encode() if id in self.special else to_bytes(name)
        self._texts = [b"" if id in self.special else own for id, own in enumerate(self.spelled)]
        self._special_ids = {added[id].content: id for id in self.special}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self.special_names = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.longest = max(map(len, self.spelled))

    def __getitem__(self, id: int) -> bytes:
        return self.spelled[id]

    def texts(self, skip_special_tokens: bool) -> list[bytes]:
        """What each token adds to an output's text."""
        return self._texts if skip_special_tokens else self.spelled

    def special_in(self, strings: list[str]) -> dict[int, str]:
        """The special tokens that these strings name, by id."""
        names = (name for each in strings for name in self.special_names.findall(each))
        return {self._special_ids[name]: name for name in names}


def _spelling(decoder: dict[str, object] | None) -> Callable[[str], bytes]:
    steps = decoder.get("decoders", [decoder]) if decoder else []
    assert isinstance(steps, list)
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _byte_level
    if "ByteFallback" in kinds:
        return _sentencepiece_or_byte
    if "Metaspace" in kinds:
        return _sentencepiece
    raise SetupError("the tokenizer is neither byte-level BPE nor SentencePiece")


def _byte_level_alphabet() -> dict[str, int]:
    """A visible Latin-1 character stands for its own byte; U+0100 onwards for the other bytes."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


# To Latin-1. The other characters of Latin-1 go to one that it lacks.
_ALPHABET = dict.fromkeys(range(256), 256) | str.maketrans(_byte_level_alphabet())


def _byte_level(name: str) -> bytes:
    try:
        return name.translate(_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # An added token is spelled as plain text.
        return name.encode()


def _sentencepiece(name: str) -> bytes:
    return name.replace("▁", " ").encode()


def _sentencepiece_or_byte(name: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else _sentencepiece(name)
