"""The command that holds a conversation in the terminal, or with piped input."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

import shoestring
from shoestring.cli import options
from shoestring.cli.output import show
from shoestring.utils.console import printable, say


def chat(
    model: options.Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int, Option(help="Most tokens in an answer.")] = 512,
    temperature: Annotated[
        float | None, Option(help="0 takes the likeliest token. The model's own, or 0.7.")
    ] = None,
    top_k: Annotated[
        int | None, Option(help="Draw from this many tokens; 0 for all. The model's own, or 50.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(help="Draw from tokens with this much probability. The model's own, or 0.9."),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same answers.")] = 0,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Talk to a model.

    Each line of standard input is a turn, and Ctrl-D ends the conversation.
    """
    messages = shoestring.chat(
        model,
        _read_turns(),
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        settings=options.overrides(assignments),
        on_text=None if as_json else _print_piece,
    )
    if as_json:
        show({"messages": messages}, "", as_json)


def _print_piece(text: str) -> None:
    say(printable(text), sys.stdout, end="")


def _read_turns() -> Iterator[str]:
    """Yield each line of standard input that is not blank. A terminal gets a prompt for it."""
    prompt = "> " if sys.stdin.isatty() else ""
    say(prompt, sys.stderr, end="")
    for line in sys.stdin:
        if turn := line.removeprefix("\ufeff").strip():
            yield turn
        say(prompt, sys.stderr, end="")
    if prompt:
        say("", sys.stderr)
