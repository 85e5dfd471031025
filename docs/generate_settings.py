"""Rewrite the tables of docs/settings.md from the schema: python docs/generate_settings.py"""

from pathlib import Path
from typing import get_args

import yaml
from pydantic import BaseModel

import shoestring
from shoestring.api.inference import SAMPLING_LIMITS
from shoestring.settings.schema import Settings
from shoestring.settings.validators import Limits
from shoestring.utils.units import BUDGET_LIMITS, INTERVAL_LIMITS, PERCENT_LIMITS

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- generate_settings.py writes everything below. -->\n"


def limits_in(annotation: object) -> list[Limits]:
    if isinstance(check := getattr(annotation, "func", None), Limits):
        return [check]
    return [limits for part in get_args(annotation) for limits in limits_in(part)]


def table(section: type[BaseModel], prefix: str = "") -> str:
    defaults = shoestring.recipes("gpt")
    rows, inner = ["| Setting | In `gpt` | Meaning | Limits |", "|---|---|---|---|"], ""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            inner += f"\n## {name}\n\n{table(type(field.default), f'{name}.')}"
        else:
            value = yaml.safe_dump(defaults[prefix + name]).splitlines()[0]
            meaning = " ".join(field.description.split())
            limits = "; ".join(map(str, limits_in(field.rebuild_annotation())))
            rows.append(f"| `{prefix}{name}` | `{value}` | {meaning} | {limits} |")
    return "\n".join(rows) + "\n" + inner


def amounts_and_flags() -> str:
    rows = [
        "| Unit | A budget, `--extend` or `--deadline` | An interval or `--pause-after` |",
        "|---|---|---|",
        *(
            f"| {unit} | {Limits(*limits)} | {Limits(*INTERVAL_LIMITS[unit])} |"
            for unit, limits in BUDGET_LIMITS.items()
        ),
        f"| percent, for an interval | | {Limits(*PERCENT_LIMITS)} |",
        "\n| Flag of `generate` | Limits |\n|---|---|",
        *(f"| `{flag}` | {limits} |" for flag, limits in SAMPLING_LIMITS.items()),
    ]
    return "\n".join(rows) + "\n"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return f"{introduction}{MARK}\n{amounts_and_flags()}\n## The run\n\n{table(Settings)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
