"""The flags that several commands share."""

from typing import Annotated

import typer

ModelOption = Annotated[
    str | None, typer.Option(envvar="TOKENSPOOL_MODEL", help="A Hugging Face name or a folder.")
]
RedisOption = Annotated[
    str | None,
    typer.Option(
        envvar="TOKENSPOOL_REDIS",
        help="The URL of a Redis with workers. Without it, a private Redis and worker start.",
    ),
]
ServerOption = Annotated[str, typer.Option(envvar="TOKENSPOOL_REDIS", help="A Redis URL.")]
ChatOption = Annotated[
    bool, typer.Option("--chat", help="Send the prompt as a user's chat message.")
]
SystemOption = Annotated[str | None, typer.Option(help="A system message. Implies --chat.")]
JsonLinesOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
