"""What the manual lets a program rely on, held against surface.txt, which has one fact to a line.

A field, a method, a choice or a JSON key is pinned only if the manual shows its name. Changing or
removing a line breaks users' programs, and needs an entry in CHANGELOG.md. For an addition, add its
line: `python tests/test_surface.py` prints them all.
"""

import dataclasses
import inspect
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import typing
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import BaseModel
from support import MANUAL

import shoestring
from shoestring.cli.app import main
from shoestring.protocols import UsesCurvature
from shoestring.settings.schema import Settings

SNAPSHOT = Path(__file__).with_name("surface.txt")
TINY = {
    "model.width": 8,
    "model.layers": 1,
    "data.vocab_size": 320,
    "data.length": 32,
    "batch.size": 4,
    "device": "cpu",
}
# These take a name from a registry, which the refusal of an unknown name lists.
NAMED = (
    *("model.design", "task.name", "optimizer.name", "schedule.name"),
    *("depth.policy", "selection.policy"),
)
# The keys of these JSON objects are the user's own names, or are listed under another heading.
OPEN_KEYS = ("budgets", "dropped", "histograms", "recipes", "seeds", "sources", "tasks")
# Users only receive the other classes, so the order of their fields is no promise.
BUILT_BY_USERS = ("Control", "Texts", "Trainer")
# The manual says that these may change. The others follow their papers.
FAST_RECIPES = ("gpt", "gpt-max", "embedder", "encoder", "seq2seq")
PLUG_INS = """
import signal
import torch

seen = {}

def observe(event):
    seen[type(event).__name__] = event

def depth(layers, plan):
    seen["plan"] = plan
    return range(layers)

def select(draw, count):
    seen["draw(n)"] = scored = draw(count)
    return scored.rows

def send(event, name):
    if type(event).__name__ == "Updated" and event.step == 2:
        signal.raise_signal(signal.Signals[name])

class Poison(torch.optim.SGD):
    def step(self, closure=None):
        self.steps = getattr(self, "steps", 0) + 1
        if self.steps > 3:
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.data.fill_(torch.nan)
"""


def read_shown_names():
    """Return every word that the manual sets as code."""
    manual = "".join(page.read_text(encoding="utf-8") for page in MANUAL)
    code = re.findall(r"```.*?```|`.*?`", manual, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


SHOWN = read_shown_names()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
def test_the_surface_is_the_one_on_record():
    found = collect_facts()
    recorded = set(SNAPSHOT.read_text(encoding="utf-8").splitlines())
    differences = [f"removed or changed: {line}" for line in sorted(recorded - found)]
    differences += [f"not in {SNAPSHOT.name}: {line}" for line in sorted(found - recorded)]
    assert differences == [], "\n".join(differences)


def arguments(name, function):
    """Order counts only where a caller can go by it."""
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in parameters if each.name != "self"), 1):
        is_ordered = each.kind is each.POSITIONAL_OR_KEYWORD
        kind = f"argument {place}" if is_ordered else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name} {kind} {each.name}{default}"


def methods(name, cls):
    for member, value in inspect.getmembers(cls):
        if member not in SHOWN and member not in ("__iter__", "__fspath__"):
            continue
        if isinstance(value, property):
            yield f"python {name}.{member} is a property"
        elif inspect.isfunction(value):
            yield f"python {name}.{member} is a method"
            yield from arguments(f"{name}.{member}", value)


def fields(name, value):
    """Of a real object, and of the records inside it."""
    for field in getattr(value, "_fields", None) or vars(value):
        if field not in SHOWN:
            continue
        yield f"python {name}.{field} is a field"
        inner = getattr(value, field)
        if dataclasses.is_dataclass(inner):
            yield from fields(f"{name}.{field}", inner)


def python_names():
    public = {name: getattr(shoestring, name) for name in shoestring.__all__}
    bases = public | {"Exception": Exception, "ValueError": ValueError}
    for name, value in public.items():
        is_class = inspect.isclass(value)
        yield f"python {name} is a {'class' if is_class else 'function'}"
        if not is_class or name in BUILT_BY_USERS:
            yield from arguments(name, value)
        if is_class:
            yield from methods(name, value)
            parents = [base for base in bases if bases[base] in value.__mro__[1:]]
            yield from (f"python {name} derives from {base}" for base in parents)
        if hasattr(value, "exit_status"):
            yield f"python {name}.exit_status = {value.exit_status}"
    yield from methods("protocols.UsesCurvature", UsesCurvature)
    yield f"python __version__ is a {type(shoestring.__version__).__name__}"


def entrances():
    for script in entry_points(group="console_scripts", name="shoestring"):
        yield f"script shoestring runs {script.value}"
    said = subprocess.check_output([sys.executable, "-m", "shoestring", "--version"], text=True)
    yield f"script python -m shoestring --version: {said.replace(shoestring.__version__, 'X')[:-1]}"


@contextmanager
def restoring_signal_handlers():
    """Undo what the entry point does to a process that it takes for its own."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        with patch.object(sys, "unraisablehook", sys.unraisablehook):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def command_line(*words, **settings):
    """The exit status and standard output. In the name of a setting, `__` stands for a dot."""
    words = [*map(str, words)]
    for key, value in settings.items():
        words += ["--set", f"{key.replace('__', '.')}={value}"]
    with (
        restoring_signal_handlers(),
        patch.object(sys, "argv", ["shoestring", *words]),
        patch.object(sys, "stdin", io.StringIO()),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return ending.value.code, output.getvalue()


def help_entries(page, heading):
    section = page.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"\n(?=  \S)", section) if section else ():
        term, _, text = entry.strip().partition("  ")
        notes = re.findall(r"\[(required|default: [^\]]*)\]", " ".join(text.split()))
        yield term.split(), "".join(f", {note}" for note in notes)


def commands():
    for [command], _ in help_entries(command_line("--help")[1], "Commands"):
        yield f"command {command}"
        page = command_line(command, "--help")[1]
        for place, (words, notes) in enumerate(help_entries(page, "Arguments"), 1):
            name = re.search(r"[A-Z]+", words[0])[0]
            yield f"command {command} argument {place} {name}{notes}"
        for words, notes in help_entries(page, "Options"):
            kind = "is a switch" if words[-1].startswith("-") else "takes a value"
            for flag in (word.rstrip(",") for word in words if word.startswith("-")):
                yield f"command {command} {flag} {kind}{notes}"


def flat(nested, prefix=""):
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


DEFAULTS = dict(flat(Settings().model_dump(mode="json")))


def list_choices(annotation):
    """Return the literal values anywhere inside a type annotation."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return parts
    return [choice for part in parts for choice in list_choices(part)]


def settings(section=Settings, prefix=""):
    shown_defaults = json.loads(json.dumps(shoestring.recipes("gpt")))
    for name, field in section.model_fields.items():
        key = prefix + name
        if isinstance(field.default, BaseModel):
            yield from settings(type(field.default), f"{key}.")
            continue
        yield f"setting {key}"
        if shown_defaults[key] == DEFAULTS[key]:
            yield f"setting {key} defaults to {json.dumps(DEFAULTS[key])}"
        for choice in list_choices(field.annotation):
            if choice in SHOWN:
                yield f"setting {key} takes {json.dumps(choice)}"


def named_choices():
    for key in NAMED:
        with pytest.raises(shoestring.InputError) as refusal:
            shoestring.train("one.txt", "1steps", settings=TINY | {key: "unheard-of"})
        names = re.search(r"Choose from: ([^.]*)", str(refusal.value))[1]
        yield from (f'setting {key} takes "{name}"' for name in names.split(", "))


def recipes():
    for name in shoestring.recipes():
        yield f"recipe {name}"
        if name in FAST_RECIPES:
            continue
        for key, value in json.loads(json.dumps(shoestring.recipes(name))).items():
            if key != "recipe" and value not in (DEFAULTS[key], "auto"):
                yield f"recipe {name} sets {key} to {json.dumps(value)}"


def keys(title, value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from keys(title, each, f"{path}[]")
    elif isinstance(value, dict) and dict(flat(value)).keys() == DEFAULTS.keys():
        form = "by dotted key" if value.keys() == DEFAULTS.keys() else "by section"
        yield f"json {title}: {path[1:]} holds every setting, {form}"
    elif isinstance(value, dict):
        is_open = path.rpartition(".")[2] in OPEN_KEYS
        for key, each in value.items():
            if is_open:
                inner = f"{path}.*"
            elif key in SHOWN or key in DEFAULTS:
                inner = f"{path}.{key}"
            else:
                continue
            yield f"json {title}: {inner[1:]}"
            yield from keys(title, each, inner)


def printed(title, *words, **settings):
    status, output = command_line(*words, "--json", **settings)
    assert status == 0, output
    yield from keys(f"{title} --json", json.loads(output))


def ending(title, *words, **settings):
    status, output = command_line(*words, "--json", **settings)
    result = json.loads(output)
    said = f"status {result['status']}" if "status" in result else f"keys {', '.join(result)}"
    yield f"exit {status} {title}, with {said}"


def write_inputs():
    book = files("shoestring") / "data/sample/alices-adventures-in-wonderland.txt"
    text = book.read_text(encoding="utf-8")
    Path("one.txt").write_text(text[:5000], "utf-8")
    Path("two.txt").write_text(text[5000:10_000], "utf-8")
    Path("surface_plug_ins.py").write_text(PLUG_INS, "utf-8")
    for task, kind in (("classify", "ab".__getitem__), ("regress", float), ("seq2seq", str)):
        rows = [{"text": text[30 * n :][:30], "label": kind(n % 2)} for n in range(40)]
        Path(f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)), "utf-8")


def outputs():
    short = ("--budget", "4steps")
    train, text = ("train", "one.txt", *short), ("one.txt", "two.txt")
    watched = {
        "log.observers": "surface_plug_ins:observe",
        "log.samples": "50%",
        "log.histograms": True,
    }
    own = {"depth.policy": "surface_plug_ins:depth", "selection.policy": "surface_plug_ins:select"}
    mixed = TINY | {"data.weights": "1,1"}
    epochs = ("--budget", "1.1epochs")
    yield from printed("train", "train", "one.txt", *epochs, "--out", "gpt", **TINY | watched)
    yield from printed("train", *train, **TINY | own)
    yield from printed("train", *train, "--dry-run", **TINY)
    yield from printed("train", *train, selection__policy="rho", **TINY)
    yield from printed("train", "train", *text, *short, **mixed)
    for recipe in ("bert", "seq2seq"):
        yield from printed("train", *train, "--recipe", recipe, "--out", recipe, **TINY)
    yield from printed("plan", "plan", "one.txt", *short, **TINY)
    yield from printed("prepare", "prepare", *text, "--out", "prepared", "--show", 1, **mixed)
    yield from printed("evaluate", "evaluate", "gpt", "two.txt", "--per-token")
    yield from printed("evaluate", "evaluate", "bert", "two.txt")
    yield from printed("generate", "generate", "gpt", "Alice", "--max-tokens", 2)
    for task, base in (("classify", "bert"), ("regress", "bert"), ("seq2seq", "seq2seq")):
        data, out = f"{task}.jsonl", f"tuned-{task}"
        tune = ("finetune", base, "--task", task, "--data", data, *short)
        yield from printed(f"finetune {task}", *tune, "--out", out)
        yield from printed(f"evaluate {task}", "evaluate", out, data)
        yield from printed(f"predict {task}", "predict", out, data)
        if task == "classify":
            yield from printed("finetune --seeds", *tune, "--seeds", 2)
    variants = ("--variant", "muon:", "--variant", "lion:optimizer.name=lion")
    compare = ("compare", "one.txt", *short, "--budget", "8steps", *variants, "--seeds", 1)
    compare += ("--out", "comparison")
    yield from ending("when a part of a comparison is done", *compare, "--part", "1/2", **TINY)
    yield from printed("compare", *compare, **TINY)
    yield from printed("calibrate", "calibrate", "--out", "prices.json", **TINY)
    yield from printed("report", "report", "gpt")
    yield from printed("export", "export", "gpt", "exported")
    yield from printed("recipes", "recipes")
    yield from printed("recipes NAME", "recipes", "gpt")
    for recipe in ("gpt-max", "crammed-bert"):
        yield from printed("train", *train, "--recipe", recipe, "--out", recipe, **TINY)
        for file in Path(recipe, "model").glob("*.py"):
            yield f"recipe {recipe} exports {file.name}"


def exit_statuses():
    import resource

    def train(title, *words, budget="20steps", **settings):
        command = ("train", "one.txt", "--budget", budget, "--out", title.replace(" ", "-"))
        return ending(title, *command, *words, **TINY | settings)

    yield from train("when done")
    yield from train("for a bad setting", model__width="wide")
    yield from train("for an unknown flag", "--unheard-of")
    yield from train("when paused", "--pause-after", "2steps")
    yield from train("when stopped early", recovery__stop_above=0.1)
    poisoned = {"optimizer.name": "surface_plug_ins:Poison", "checkpoint.every": "1steps"}
    yield from train("when diverged", log__observers="surface_plug_ins:observe", **poisoned)
    for name in ("SIGINT", "SIGTERM"):
        sender = f"surface_plug_ins:send(name='{name}')"
        yield from train(f"on {name}", budget="500steps", log__observers=sender)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        failure = [*ending("when a file cannot be written", "export", "gpt", "too-large")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    yield from failure


def stored_keys():
    for path in Path().rglob("summary.json"):
        title = "a comparison's" if path.with_name("comparison.json").exists() else "a run's"
        yield from keys(f"{title} summary.json", json.loads(path.read_bytes()))
    for path in Path().rglob("metrics.jsonl"):
        for line in map(json.loads, path.read_bytes().splitlines()):
            yield from keys(f"metrics.jsonl {line['event']}", line)


def objects():
    """What callers get back, and what plug-ins are given."""
    seen = sys.modules["surface_plug_ins"].seen | {
        "Control": shoestring.Control(),
        "Texts": shoestring.Texts([]),
        "Plan": shoestring.plan("one.txt", "4steps", settings=TINY),
        "Run": shoestring.train(out="gpt", quiet=True),
    }
    for name, value in seen.items():
        yield from fields(name, value)


def collect_facts():
    """Return every fact. This fills the working directory with inputs and runs."""
    write_inputs()
    parts = (python_names, entrances, commands, settings, named_choices, recipes)
    parts += (outputs, exit_statuses, stored_keys, objects)  # each needs those before it
    return {fact for part in parts for fact in part()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        print(*sorted(collect_facts()), sep="\n")
