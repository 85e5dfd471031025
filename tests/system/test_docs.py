"""The manual's links, paths, flags, settings and claims, held against the code.

test_docs_examples.py runs its examples.
"""

import inspect
import re
import runpy

import pytest
import typer
from support import MANUAL, ROOT

import shoestring
from shoestring.cli.program import app
from shoestring.planning.sizing import Resources, size_run
from shoestring.settings.registry import OBJECTIVES, OPTIMIZERS, TASKS
from shoestring.settings.request import Request

PACKAGE = ROOT / "src/shoestring"
COMMANDS = typer.main.get_command(app).commands
SETTINGS = shoestring.recipes("gpt").keys()
FILE_SUFFIXES = ("csv", "gguf", "json", "onnx", "py", "safetensors", "txt")


def read_page(name):
    """Return a page of docs/ on one line, so that a phrase is found wherever it wraps."""
    return " ".join((ROOT / "docs" / name).read_text(encoding="utf-8").split())


def find_in_manual(pattern, fenced=True):
    """Return each match with its page's name. Without `fenced`, code blocks are left out."""
    found = []
    for page in MANUAL:
        text = page.read_text(encoding="utf-8")
        if not fenced:
            text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        found += [(page.name, match) for match in re.findall(pattern, text)]
    assert found, pattern
    return found


def read_sources(folder, pattern="*.py"):
    return "".join(file.read_text(encoding="utf-8") for file in folder.rglob(pattern))


def list_anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_flags(command):
    return [flag for each in command.params for flag in each.opts if flag.startswith("--")]


def test_the_settings_page_is_current():
    """If this fails, run python docs/generate_settings.py."""
    script = runpy.run_path(str(ROOT / "docs/generate_settings.py"))
    assert script["generate_page"]() == script["PAGE"].read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    broken = []
    for path, anchor in links:
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_pages_that_the_code_names_exist():
    code = "".join(read_sources(ROOT / folder) for folder in ("src", "benchmarks", "examples"))
    named = set(re.findall(r"docs/[\w-]+\.md", code))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_source_files_that_the_manual_names_exist():
    """A path starts from the repository or the package. NAME stands for a file to write."""
    paths = find_in_manual(r"(?<![\w/*.-])((?:[a-z_]+/)+[a-z_0-9]+\.(?:py|c))\b")
    paths += find_in_manual(r"`((?:tests|benchmarks|examples|\.ci)/[\w/.]*)`")
    missing = [
        (page, path)
        for page, path in paths
        if not (ROOT / path).exists() and not (PACKAGE / path).exists()
    ]
    assert missing == []


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_the_classes_and_functions_that_a_page_names_exist(name):
    prose = re.sub(r"```.*?```", "", read_page(name))
    named = set(re.findall(r"`([A-Z]\w+|[a-z]+_\w+)[`(]", prose)) - {"NAME"}
    words = set(re.findall(r"\w+", read_sources(PACKAGE)))
    assert named
    assert named - words == set()


def test_the_flags_that_the_manual_names_exist():
    known = {flag for command in COMMANDS.values() for flag in list_flags(command)}
    known |= set(re.findall(r'"(--[a-z-]+)"', read_sources(ROOT / "benchmarks"))) | {"--help"}
    named = find_in_manual(r"`(--[a-z-]+)", fenced=False)
    assert [(page, flag) for page, flag in named if flag not in known] == []


def test_the_settings_that_the_manual_names_exist():
    sections = "|".join({key.partition(".")[0] for key in SETTINGS if "." in key})
    named = find_in_manual(rf"(?:`|--set '?)((?:{sections})\.\w+)")
    unknown = [
        (page, key)
        for page, key in named
        if key not in SETTINGS and key.partition(".")[2] not in FILE_SUFFIXES
    ]
    assert unknown == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("getting-started.md", COMMANDS),
        ("pretraining.md", [*shoestring.recipes(), *OBJECTIVES, *OPTIMIZERS]),
        ("fine-tuning.md", TASKS),
    ],
    ids=["commands", "recipes, objectives and optimizers", "tasks"],
)
def test_every_choice_is_in_the_manual(page, names):
    text = read_page(page)
    assert [name for name in names if not re.search(f"`{name}[` ]", text)] == []


def test_the_manual_lists_each_flag_that_python_names_otherwise():
    section = read_page("getting-started.md").partition("## Python")[2]
    listed = re.findall(r"\| `(--[a-z]+)` \|", section)
    different = {"--variants"}  # an argument of that name exists, but it stands for --variant
    for name, command in COMMANDS.items():
        arguments = inspect.signature(getattr(shoestring, name)).parameters
        for flag in list_flags(command):
            if flag.removeprefix("--").replace("-", "_") not in arguments:
                different.add(flag)
    assert different == set(listed)


def size_for(budget, gpus=0):
    return size_run(Request.gather({"budget": budget}), Resources(1e12, gpus))


def test_the_manual_has_the_sizes_that_a_cpu_and_a_gpu_get():
    cpu = size_for("1e14flops").model
    gpu = size_for("1e14flops", gpus=1).model
    claim = f"width {cpu.width} and {cpu.layers} layers on a CPU, and {gpu.width} and {gpu.layers} "
    assert claim in read_page("pretraining.md")


def test_a_sampled_softmax_lasts_as_long_as_the_manual_says():
    ends = {size_for(f"1e{power}flops").softmax.sampled_until for power in range(10, 24, 2)}
    assert ends - {0} == {1}
    assert "it lasts for the whole run" in read_page("pretraining.md")
