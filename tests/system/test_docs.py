import inspect
import re
import runpy
import shlex

import pytest
import typer
from support import ROOT

import shoestring
from shoestring.cli.program import app
from shoestring.planning.sizing import Resources, size_run
from shoestring.settings.registry import TASKS
from shoestring.settings.request import Request

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/generate_settings.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_scripts_that_a_page_runs_exist(page):
    scripts = re.findall(r"(?:python|slow) (\w+/\S+\.py)", page.read_text(encoding="utf-8"))
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_the_architecture_page_names_real_files_and_classes():
    package, page = ROOT / "src/shoestring", prose("architecture.md")
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert [file for file in files if not (package / file).exists()] == []
    source = "".join(file.read_text(encoding="utf-8") for file in package.rglob("*.py"))
    defined = re.findall(r"(?:class|def) (\w+)", source)
    assert set(re.findall(r"`([A-Z]\w+|[a-z]+_\w+)`", page)) - set(defined) == set()


def test_the_tutorial_runs(cli, capsys):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *words = shlex.split(re.sub(r"--budget \S+", "--budget 30steps", line))
        if program == "python":
            runpy.run_path(str(ROOT / words[0]))
        else:
            assert cli(*words).status == 0, line
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert re.search("Austen|Stevenson|Sewell", capsys.readouterr().out)


def prose(name):
    return " ".join((ROOT / "docs" / name).read_text(encoding="utf-8").split())


def test_the_guide_lists_each_flag_that_python_names_otherwise():
    listed = re.findall(r"\| `(--[a-z]+)` \|", prose("guide.md").partition("## Python")[2])
    different = set()
    for name, command in typer.main.get_command(app).commands.items():
        arguments = inspect.signature(getattr(shoestring, name)).parameters
        flags = (each.opts[0] for each in command.params if each.opts[0].startswith("--"))
        different |= {flag for flag in flags if flag[2:].replace("-", "_") not in arguments}
    assert different | {"--variants"} == set(listed)


def test_the_guide_has_the_sizes_that_a_cpu_and_a_gpu_get():
    request = Request.gather({"budget": "1e14flops"})
    cpu, gpu = (size_run(request, Resources(1e12, count)).model for count in (0, 1))
    assert (
        f"width {cpu.width} and {cpu.layers} layers on a CPU, and {gpu.width} and {gpu.layers} on"
        in prose("guide.md")
    )


def test_a_sampled_softmax_lasts_as_long_as_the_guide_says():
    requests = [Request.gather({"budget": f"1e{power}flops"}) for power in range(10, 24, 2)]
    ends = {size_run(request, Resources(1e12)).softmax.sampled_until for request in requests}
    assert ends - {0} == {1}
    assert "it lasts for the whole run" in prose("guide.md")


def test_tagging_is_offered_only_if_there_is_such_a_task():
    assert "tag" in TASKS or not re.search(r"\btag text", prose("recipes.md"))
