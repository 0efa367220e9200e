"""Defines the flags that several commands share, and the questions that they ask."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from market.base.errors import InputError, TensorbidError

if TYPE_CHECKING:
    from market.settings.network import Verifier

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before paying.")]
Agreed = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Config = Annotated[
    Path | None, typer.Option(help="The node's config.", show_default="node.toml in the home")
]
Keystore = Annotated[Path | None, typer.Option(help="The encrypted key to use.")]
PasswordFile = Annotated[Path | None, typer.Option(help="A file with the keystore's password.")]
RpcUrl = Annotated[str | None, typer.Option(help="Reach the chain here, not as network.toml says.")]
Listen = Annotated[str, typer.Option(help="The multiaddr at which miners reach this machine.")]
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def with_parameters(command: Command, parameters: Iterable[Parameter]) -> Command:
    """Set the signature from which typer builds a command's arguments and flags."""
    named = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = Signature(named)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in named}
    return command


def parse_address(text: str) -> str:
    from market.settings.network import check_address

    try:
        return check_address(text)
    except ValueError as error:
        raise InputError(f"{error}.") from None


def parse_verifier(text: str, flag: str = "--verifier") -> "Verifier":
    from node.operator.deploy import make_verifier

    address, equals, peer = text.partition("=")
    if not equals:
        raise InputError(
            f"{flag} takes ADDRESS=MULTIADDR. `tensorbid node init --role verifier` prints both."
        )
    return make_verifier(parse_address(address), peer.strip())


def confirm(question: str, otherwise: str) -> None:
    try:
        agreed = typer.confirm(question, err=True)
    except typer.Abort:
        raise InputError(f"{otherwise} Answer y, or add --yes.") from None
    if not agreed:
        raise TensorbidError(otherwise)


def ask_secret(question: str, *, twice: bool = False) -> str:
    return str(typer.prompt(question, hide_input=True, err=True, confirmation_prompt=twice))
