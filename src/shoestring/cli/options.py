"""Arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

Corpus = Annotated[
    list[str] | None,
    Argument(metavar="CORPUS", help="Files, folders or globs; `sample` is the bundled text."),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a transformers folder or a Hub name.")
]
Budget = Annotated[
    str | None,
    Option(metavar="AMOUNT", help="90s, 10m, 1h30m, 500steps, 20Mtokens, 1e15flops or 3epochs."),
]
Recipe = Annotated[str | None, Option(metavar="NAME", help="The recipe; gpt if not given.")]
Valid = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="Text to validate on. Without it, some of the corpus is held out."),
]
From = Annotated[
    str | None, Option("--from", metavar="MODEL", help="Continue pretraining this model.")
]
Out = Annotated[
    str | None, Option(metavar="RUN", help="The run folder; one under runs/ if not given.")
]
Deadline = Annotated[
    str | None, Option(metavar="TIME", help="End the whole command in time, cutting the budget.")
]
PauseAfter = Annotated[
    str | None, Option(metavar="AMOUNT", help="Save and exit after this long, to go on later.")
]
Devices = Annotated[
    int | None, Option(metavar="N", help="Start this many processes, one for each GPU.")
]
Prices = Annotated[
    str | None, Option(metavar="FILE", help="Count time by these prices; or t5, or bert.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Seed of the weights and the data order.")]
Config = Annotated[str | None, Option(metavar="FILE", help="A YAML file of settings.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting; may be repeated.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def overrides(words: list[str] | None) -> dict[str, object]:
    """Parse the values of --set into settings by their dotted names."""
    from shoestring.settings.yaml_io import parse_assignments

    return parse_assignments(words or [])
