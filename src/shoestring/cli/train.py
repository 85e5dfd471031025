"""The commands that train, or get ready to."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Context, Option

import shoestring
from shoestring.cli import options
from shoestring.cli.ending import report_ending
from shoestring.cli.launch import launch, wants_launch
from shoestring.cli.output import show

_TASKS = (
    "classify, multilabel, regress, tag, embed, seq2seq or chat on your own data; sni; glue, or "
    "one task of it such as sst2."
)


def train(
    context: Context,
    corpus: options.Corpus = None,
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    out: options.Out = None,
    valid: options.Valid = None,
    seed: options.Seed = None,
    config: options.Config = None,
    assignments: options.Set = None,
    from_model: options.From = None,
    prices: options.Prices = None,
    deadline: options.Deadline = None,
    pause_after: options.PauseAfter = None,
    devices: options.Devices = None,
    extend: Annotated[
        str | None, Option(metavar="AMOUNT", help="Give the finished run in --out more budget.")
    ] = None,
    replay: Annotated[
        str | None, Option(metavar="RUN", help="Repeat that run exactly, from its logged progress.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Try a few updates, scoring and export; keep nothing.")
    ] = False,
    as_json: options.Json = False,
) -> int:
    """Pretrain a model on your text within a budget.

    The same command resumes a run that was stopped, and so does --out alone.
    """
    control, words = context.obj
    if wants_launch(devices):
        return launch(words, devices or 1)
    run = shoestring.train(
        corpus or (),
        budget,
        recipe=recipe,
        out=out,
        valid=valid,
        seed=seed,
        config=config,
        from_model=from_model,
        prices=prices,
        settings=options.overrides(assignments),
        deadline=deadline,
        pause_after=pause_after,
        extend=extend,
        replay=replay,
        dry_run=dry_run,
        control=control,
    )
    return report_ending(run, control, as_json, dry_run)


def finetune(
    context: Context,
    model: options.Model,
    task: Annotated[str, Option(metavar="NAME", help=_TASKS)],
    data: Annotated[
        str, Option(metavar="PATH", help="A file, or a folder with train and dev files.")
    ],
    budget: options.Budget = None,
    out: options.Out = None,
    valid: options.Valid = None,
    seed: options.Seed = None,
    seeds: Annotated[
        int, Option(metavar="N", help="Train this many times, and report medians.")
    ] = 1,
    config: options.Config = None,
    assignments: options.Set = None,
    deadline: options.Deadline = None,
    pause_after: options.PauseAfter = None,
    devices: options.Devices = None,
    as_json: options.Json = False,
) -> int:
    """Fine-tune a model on a task.

    Without --budget, it trains for the task's usual number of epochs.
    """
    control, words = context.obj
    if wants_launch(devices):
        return launch(words, devices or 1)
    run = shoestring.finetune(
        model,
        task,
        data,
        budget,
        out=out,
        valid=valid,
        seed=seed,
        seeds=seeds,
        config=config,
        settings=options.overrides(assignments),
        deadline=deadline,
        pause_after=pause_after,
        control=control,
    )
    return report_ending(run, control, as_json)


def plan(
    corpus: options.Corpus = None,
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    valid: options.Valid = None,
    seed: options.Seed = None,
    config: options.Config = None,
    assignments: options.Set = None,
    from_model: options.From = None,
    prices: options.Prices = None,
    hardware: Annotated[
        str | None, Option(metavar="CARDS", help="Estimate for these GPUs: 8xh100, rtx4090, t4...")
    ] = None,
    corpus_tokens: Annotated[
        str | None, Option(metavar="COUNT", help="Plan for a text of this size, such as 500M.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the model and forecast that train would choose."""
    settings = options.overrides(assignments)
    chosen = shoestring.plan(
        corpus or (),
        budget,
        recipe=recipe,
        valid=valid,
        seed=seed,
        config=config,
        from_model=from_model,
        prices=prices,
        settings=settings,
        hardware=hardware,
        corpus_tokens=corpus_tokens,
    )
    show(chosen.as_json(), str(chosen), as_json)


def prepare(
    out: Annotated[str, Option(metavar="FOLDER", help="Where to store it. It is itself a CORPUS.")],
    corpus: options.Corpus = None,
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    valid: options.Valid = None,
    seed: options.Seed = None,
    config: options.Config = None,
    assignments: options.Set = None,
    examples: Annotated[
        int, Option("--show", metavar="N", help="Also print the first N training rows, decoded.")
    ] = 0,
    as_json: options.Json = False,
) -> None:
    """Tokenize a corpus once, to train on it many times."""
    report = shoestring.prepare(
        corpus or (),
        out,
        budget=budget,
        recipe=recipe,
        valid=valid,
        seed=seed,
        config=config,
        settings=options.overrides(assignments),
        show=examples,
    )
    show(report, _describe_corpus(report), as_json)


def _describe_corpus(report: Mapping[str, Any]) -> str:
    """Return a table of a prepared corpus's sizes, followed by any decoded rows."""
    rows = {
        "Documents": f"{report['documents']:,}",
        "Bytes": f"{report['bytes']:,}",
        "Tokens": f"{report['tokens']:,}",
        "  held out": f"{report['valid_tokens']:,}",
    }
    for name, source in report.get("sources", {}).items():
        rows[f"  {name}"] = f"{source['tokens']:,}"
    rows["Bytes per token"] = f"{report['bytes'] / report['tokens']:.2f}"
    rows["Vocabulary"] = f"{report['vocab_size']:,}"
    rows["Held-out text seen in training"] = f"{report['valid_overlap'] or 0:.1%}"
    for reason, count in report["dropped"].items():
        rows[f"Dropped: {reason}"] = f"{count:,}"
    lines = [f"{name:32}{value:>14}" for name, value in rows.items()]
    for number, text in enumerate(report.get("examples", []), 1):
        lines.append(f"\nRow {number}\n{text}")
    return "\n".join(lines)


def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to show.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the recipes, or every setting of one."""
    import yaml

    found = shoestring.recipes(name)
    if name is None:
        text = "\n".join(f"{recipe:14}{summary}" for recipe, summary in found.items())
        show({"recipes": found}, text, as_json)
    else:
        show({"settings": found}, yaml.safe_dump(found, sort_keys=False).rstrip(), as_json)
