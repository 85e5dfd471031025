"""The commands that use a model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import shoestring
from shoestring.cli import options
from shoestring.cli.output import show
from shoestring.cli.scores import describe_baselines, describe_scores, describe_zero_shot
from shoestring.errors import InputError
from shoestring.exports.registry import EXPORT_FORMATS, describe_dtypes
from shoestring.utils.console import say
from shoestring.utils.csv_output import column_names, to_csv
from shoestring.utils.files import new_file, require_new_file, to_json
from shoestring.utils.units import counted

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

_BAR_WIDTH = 20
_SCORES_OF_EXAMPLES = {"f1", "pearson", "rouge_l", "score", "standard_error"}  # not of plain text


def evaluate(
    model: options.Model,
    corpus: options.Corpus = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Score without training: blimp, lambada, piqa, choice, or a task such as sni.",
        ),
    ] = None,
    per_token: Annotated[bool, Option("--per-token", help="Also show each token's loss.")] = False,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on text, a task or labelled data.

    A pretrained model is scored on text, or zero-shot on a --task. A fine-tuned one is scored on
    labelled rows that it has not learnt, beside its baselines.
    """
    settings = options.overrides(assignments)
    scores = shoestring.evaluate(
        model, corpus or [], task=task, per_token=per_token, settings=settings
    )
    show(scores, "\n".join(_describe_evaluation(scores)), as_json)


def _describe_evaluation(scores: "ScoresJSON") -> list[str]:
    lines = [_draw_token_loss(each["token"], each["loss"]) for each in scores.get("tokens", [])]
    if "chance" in scores:
        lines += describe_zero_shot(scores)
    elif scores.keys() & _SCORES_OF_EXAMPLES:
        lines += describe_scores(scores, "example", scores.get("metric"))
    else:
        lines += describe_scores(scores, "window", scores.get("metric"))
    if "baselines" in scores:
        lines += describe_baselines(scores, scores, scores["metric"])
    return lines


def _draw_token_loss(token: str, loss: float) -> str:
    """Return a line with a token's loss as a number and as a bar."""
    bar = "#" * min(_BAR_WIDTH, round(loss))
    return f"{loss:6.2f}  {bar:{_BAR_WIDTH}}  {token!r}"


def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(metavar="[PROMPT]", help="The text to continue.")] = "",
    max_tokens: Annotated[int, Option(help="Most tokens to add.")] = 100,
    temperature: Annotated[
        float | None,
        Option(help="0 takes the likeliest token. The model's own, or 0.8 for decoders."),
    ] = None,
    top_k: Annotated[
        int | None, Option(help="Draw from this many tokens; 0 for all. The model's own, or 50.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(help="Draw from tokens with this much probability. The model's own, or 1."),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt, fill its gaps or answer it.

    A decoder continues it. An encoder or encoder-decoder fills each [MASK].
    """
    text = shoestring.generate(
        model,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        settings=options.overrides(assignments),
    )
    show({"prompt": prompt, "text": text}, text, as_json)


def predict(
    model: options.Model,
    file: Annotated[str, Argument(metavar="FILE", help="A table or JSON, or a text on each line.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="A new .csv or .jsonl file.")] = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Label each row of a file with a fine-tuned model."""
    if out:
        require_new_file(out)
        if out.suffix.lower() not in (".csv", ".jsonl"):
            raise InputError(f"--out {out} should end in .csv or .jsonl.")
    rows = shoestring.predict(model, file, settings=options.overrides(assignments))
    if out:
        _write_rows(out, rows)
        show({"predictions": rows}, f"Wrote {counted(len(rows), 'row')} to {out}", as_json)
        return
    table = to_csv(column_names(rows), rows).removesuffix("\n")
    if as_json or sys.stdout.isatty():
        show({"predictions": rows}, table, as_json)
    else:  # only a terminal needs control characters taken out of the user's cells
        say(table, sys.stdout)


def _write_rows(out: Path, rows: list[dict[str, Any]]) -> None:
    with new_file(out) as file:
        if out.suffix.lower() == ".jsonl":
            file.writelines(f"{to_json(row)}\n".encode() for row in rows)
        else:  # by its mark, spreadsheets know it for UTF-8
            file.write(to_csv(column_names(rows), rows).encode("utf-8-sig"))


def export(
    model: options.Model,
    folder: Annotated[str, Argument(metavar="FOLDER", help="A new or empty folder.")],
    format: Annotated[
        str, Option(metavar="NAME", help=f"One of: {', '.join(EXPORT_FORMATS)}.")
    ] = "transformers",
    push: Annotated[
        str | None, Option(metavar="REPO", help="Also upload it to the Hub, privately.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Let everyone see what is pushed.")] = False,
    as_json: options.Json = False,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help=f"The weights' type, with {describe_dtypes()}.")
    ] = None,
) -> None:
    """Write a model out for transformers, llama.cpp or onnxruntime."""
    written = shoestring.export(model, folder, format=format, push=push, public=public, dtype=dtype)
    result = {"folder": str(written), "format": format, "pushed": push}
    show(result, f"Exported to {written}", as_json)
