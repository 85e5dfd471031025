"""Rewrite the tables of docs/settings.md from the schema: python docs/generate_settings.py"""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import shoestring
from shoestring.settings.sampling import SAMPLING_LIMITS
from shoestring.settings.schema import MOST_USED, Settings
from shoestring.settings.validators import Limits
from shoestring.utils.units import BUDGET_LIMITS, INTERVAL_LIMITS, PERCENT_LIMITS

PAGE = Path(__file__).with_name("settings.md")
USUAL_MARK = "<!-- generate_settings.py writes the usual settings here. -->\n"
REFERENCE_MARK = "<!-- generate_settings.py writes the limits and every setting here. -->\n"
END_MARK = "<!-- End of the generated part. -->\n"


def walk_fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting in a section and those inside it."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from walk_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(walk_fields(Settings))
DEFAULTS = shoestring.recipes("gpt")


def find_limits(annotation: object) -> list[Limits]:
    """Return the limits that the validators anywhere inside a type annotation enforce."""
    validator = getattr(annotation, "func", None)
    if isinstance(validator, Limits):
        return [validator]
    return [limits for part in get_args(annotation) for limits in find_limits(part)]


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in [header, *rows]:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |\n")
    lines.insert(1, "|---" * len(header) + "|\n")
    return "".join(lines)


def describe_setting(key: str) -> list[str]:
    """Return the cells with a setting's key, default and meaning."""
    default = yaml.safe_dump(DEFAULTS[key], default_flow_style=True).splitlines()[0]
    meaning = " ".join(FIELDS[key].description.split())
    return [f"`{key}`", f"`{default}`", meaning]


def format_usual_settings() -> str:
    rows = [describe_setting(key) for key in MOST_USED]
    return format_table(["Setting", "Default", "Meaning"], rows)


def format_amount_limits() -> str:
    rows = [
        [unit, str(Limits(*limits)), str(Limits(*INTERVAL_LIMITS[unit]))]
        for unit, limits in BUDGET_LIMITS.items()
    ]
    rows.append(["percent", "", str(Limits(*PERCENT_LIMITS))])
    header = ["Unit", "A budget, `--extend` or `--deadline`", "An interval or `--pause-after`"]
    return format_table(header, rows)


def format_sampling_limits() -> str:
    rows = [[f"`{flag}`", str(limits)] for flag, limits in SAMPLING_LIMITS.items()]
    return format_table(["Flag of `generate` and `chat`", "Limits"], rows)


def format_all_settings() -> str:
    """Return a heading and a table for each section of the schema."""
    sections: dict[str, list[list[str]]] = {}
    for key, field in FIELDS.items():
        section = key.rpartition(".")[0] or "The run"
        limits = "; ".join(str(each) for each in find_limits(field.rebuild_annotation()))
        sections.setdefault(section, []).append([*describe_setting(key), limits])
    header = ["Setting", "Default", "Meaning", "Limits"]
    tables = [f"### {name}\n\n{format_table(header, rows)}" for name, rows in sections.items()]
    return "\n".join(["## Every setting\n", *tables])


def replace_part(page: str, mark: str, text: str) -> str:
    """Return the page with `text` in place of what stands between `mark` and the next end mark."""
    before, rest = page.split(mark)
    after = rest.partition(END_MARK)[2]
    return f"{before}{mark}\n{text}\n{END_MARK}{after}"


def generate_page() -> str:
    reference = "\n".join([format_amount_limits(), format_sampling_limits(), format_all_settings()])
    page = PAGE.read_text(encoding="utf-8")
    page = replace_part(page, USUAL_MARK, format_usual_settings())
    return replace_part(page, REFERENCE_MARK, reference)


if __name__ == "__main__":
    PAGE.write_text(generate_page(), encoding="utf-8")
