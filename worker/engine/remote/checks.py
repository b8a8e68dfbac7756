"""What a server must pass before it gets any job, at the start and after an outage."""

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.remote.server import (
    Completion,
    Expected,
    Refused,
    Server,
    ServerFailed,
)

SAMPLE = "The quick brown fox jumps over the lazy dog, and reads on."


def words_among(pieces: list[bytes], special: set[int]) -> dict[int, str]:
    spelled = {id: piece.decode(errors="replace").strip() for id, piece in enumerate(pieces)}
    return {id: word for id, word in spelled.items() if word.isalnum() and id not in special}


def _differs(expected: Expected) -> str:
    return f"has another tokenizer than {expected.names[0]!r}"


async def check_splitting(server: Server, expected: Expected) -> None:
    text, ours = expected.sample
    # SentencePiece tokenizers disagree about a space before the first word, which is no matter.
    if (await server.tokenize(text))[1 - len(ours) :] != ours[1:]:
        raise SetupError(f"{_differs(expected)}: it splits a test sentence otherwise")


async def check_tokenizer(server: Server, expected: Expected) -> None:
    """If it spelled its tokens otherwise than we do, every output would be garbage."""
    await check_splitting(server, expected)
    # Only what each id spells matters for the tokens that we exchange. Decoders tidy up spaces and
    # punctuation, each in its own way, so this compares the words.
    words, differs = expected.words, _differs(expected)
    try:
        theirs = "".join((await server.detokenize([*words])).split())
    except Refused:
        raise SetupError(f"{differs}: it does not know all of our tokens") from None
    position = 0
    for id, word in words.items():
        if not theirs.startswith(word, position):
            raise SetupError(f"{differs}: its token {id} is not {word!r}")
        position += len(word)


async def check_streaming(server: Server, expected: Expected, scored: bool) -> None:
    """Stream a few tokens as a job would, or jobs would get the blame for a broken server."""
    completion = Completion(expected.sample[1], 3, top=1 if scored else None)
    if not [token async for output in server.complete(completion) for token in output.tokens]:
        raise ServerFailed("ended a test request that had no token")
