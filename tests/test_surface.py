"""All that a program may rely on, held against surface.txt, which has one fact to a line.

No line there may change or go. For an addition, add its line: `python tests/test_surface.py` prints
them all. This file uses only what a user's program can, so it stays as it is when modules move.
"""

import dataclasses
import inspect
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import typing
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import BaseModel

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


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
def test_the_surface_is_the_one_on_record():
    done = subprocess.run([sys.executable, __file__], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    found = set(done.stdout.splitlines())
    recorded = set(SNAPSHOT.read_text(encoding="utf-8").splitlines())
    differences = [f"removed or changed: {line}" for line in sorted(recorded - found)]
    differences += [f"not in {SNAPSHOT.name}: {line}" for line in sorted(found - recorded)]
    assert not differences, "\n".join(differences)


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
        if member.startswith("_") and member not in ("__iter__", "__fspath__"):
            continue
        if isinstance(value, property):
            yield f"python {name}.{member} is a property"
        elif inspect.isfunction(value):
            yield f"python {name}.{member} is a method"
            yield from arguments(f"{name}.{member}", value)


def fields(name, value):
    """Of a real object, and of the records inside it."""
    for field in getattr(value, "_fields", None) or vars(value):
        if field.startswith("_"):
            continue
        yield f"python {name}.{field} is a field"
        inner = getattr(value, field)
        for each in inner.values() if isinstance(inner, dict) else [inner]:
            if dataclasses.is_dataclass(each):
                yield from fields(f"{name}.{field}{'[...]' * isinstance(inner, dict)}", each)


def python_names():
    public = {name: getattr(shoestring, name) for name in shoestring.__all__}
    bases = public | {"Exception": Exception, "ValueError": ValueError}
    for name, value in public.items():
        is_class = inspect.isclass(value)
        yield f"python {name} is a {'class' if is_class else 'function'}"
        if not (is_class and issubclass(value, Exception)):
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
    for file in (files("shoestring") / "data/sample").iterdir():
        yield f"resource shoestring/data/sample/{file.name}"


def command_line(*words, **settings):
    """The exit status and standard output. In the name of a setting, `__` stands for a dot."""
    words = [*map(str, words)]
    for key, value in settings.items():
        words += ["--set", f"{key.replace('__', '.')}={value}"]
    with (
        patch.object(sys, "argv", ["shoestring", *words]),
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


def allowed(annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    words = {type(None): "null", bool: "true or false", int: "an integer", float: "a number"}
    if origin is typing.Literal:
        yield from map(json.dumps, parts)
    elif origin in (tuple, list):
        yield "a list"
    elif origin:
        for part in parts[:1] if origin is typing.Annotated else parts:
            yield from allowed(part)
    else:
        yield words.get(annotation, "a string")


def settings(section=Settings, prefix=""):
    for name, field in section.model_fields.items():
        key, kind = prefix + name, field.annotation
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            yield from settings(kind, f"{key}.")
        else:
            yield f"setting {key} defaults to {json.dumps(DEFAULTS[key])}"
            yield from (f"setting {key} takes {value}" for value in allowed(kind))


def named_choices():
    for key in NAMED:
        with pytest.raises(shoestring.InputError) as refusal:
            shoestring.train("one.txt", "1steps", settings=TINY | {key: "unheard-of"})
        names = re.search(r"Choose from: ([^.]*)", str(refusal.value))[1]
        yield from (f'setting {key} takes "{name}"' for name in names.split(", "))


def recipes():
    for name in shoestring.recipes():
        yield f"recipe {name}"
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
        for key, each in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in OPEN_KEYS else key}"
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
    Path("plug_ins.py").write_text(PLUG_INS, "utf-8")
    for task, kind in (("classify", "ab".__getitem__), ("regress", float), ("seq2seq", str)):
        rows = [{"text": text[30 * n :][:30], "label": kind(n % 2)} for n in range(40)]
        Path(f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)), "utf-8")


def outputs():
    short = ("--budget", "4steps")
    train, text = ("train", "one.txt", *short), ("one.txt", "two.txt")
    watched = {"log.observers": "plug_ins:observe", "log.samples": "50%", "log.histograms": True}
    own = {"depth.policy": "plug_ins:depth", "selection.policy": "plug_ins:select"}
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
    poisoned = {"optimizer.name": "plug_ins:Poison", "checkpoint.every": "1steps"}
    yield from train("when diverged", log__observers="plug_ins:observe", **poisoned)
    for name in ("SIGINT", "SIGTERM"):
        sender = f"plug_ins:send(name='{name}')"
        yield from train(f"on {name}", budget="500steps", log__observers=sender)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    failure = [*ending("when a file cannot be written", "export", "gpt", "too-large")]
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
    seen = sys.modules["plug_ins"].seen | {
        "Control": shoestring.Control(),
        "Texts": shoestring.Texts([]),
        "Plan": shoestring.plan("one.txt", "4steps", settings=TINY),
        "Run": shoestring.train(out="gpt", quiet=True),
    }
    for name, value in seen.items():
        yield from fields(name, value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        write_inputs()
        parts = (python_names, entrances, commands, settings, named_choices, recipes)
        parts += (outputs, exit_statuses, stored_keys, objects)  # each needs those before it
        print(*sorted({fact for part in parts for fact in part()}), sep="\n")
