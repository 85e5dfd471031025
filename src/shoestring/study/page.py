"""Writing a report's HTML page and its CSV files, without replacing anything of the user's."""

import base64
import hashlib
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from pathlib import Path

from shoestring.errors import InputError
from shoestring.utils.files import write_text

Row = dict[str, object]  # of a table


class Page:
    """The file of a report. It may replace an earlier report, and the tables written with it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._template = (files("shoestring.study") / "page.html").read_text(encoding="utf-8")
        self._earlier = self._read_earlier_report()

    def write(self, title: str, sections: Mapping[str, str], tables: Mapping[Path, str]) -> None:
        """Write the sections that are not empty, and the CSV text of each table."""
        tables = {path: "\ufeff" + text for path, text in tables.items()}  # for spreadsheets
        for path, text in tables.items():
            self._require_replaceable(path, text)
        heading = f"<title>{escape(title)}</title><h1>{escape(title)}</h1>"
        body = "".join(f"<h2>{name}</h2>{content}" for name, content in sections.items() if content)
        marks = "".join(_mark_table(text.encode()) for text in tables.values())
        write_text(self._path, self._template.replace("<!-- body -->", heading + body + marks))
        for path, text in tables.items():
            write_text(path, text)

    def _read_earlier_report(self) -> str:
        """Return the report that is to be replaced, if there is one. Any other file is refused."""
        if not self._path.exists():
            return ""
        if not self._path.is_file():
            raise _refuse_to_replace(self._path)
        earlier = self._path.read_text("utf-8-sig", "replace")
        opening = self._template[: self._template.index("<style>")]
        if not earlier.startswith(opening):
            raise _refuse_to_replace(self._path)
        return earlier

    def _require_replaceable(self, path: Path, text: str) -> None:
        """Refuse a file in a table's place, unless it is that table or the earlier report's."""
        if not path.exists():
            return
        if not path.is_file():
            raise _refuse_to_replace(path)
        content = path.read_bytes()
        if content != text.encode() and _mark_table(content) not in self._earlier:
            raise _refuse_to_replace(path)


def _mark_table(table: bytes) -> str:
    """Return the comment by which a page knows a table that was written with it."""
    return f"<!-- table {hashlib.sha256(table).hexdigest()} -->"


def _refuse_to_replace(path: Path) -> InputError:
    return InputError(f"The report would replace {path}. Move it, or choose another --out.")


def render_table(rows: list[Row]) -> str:
    """Return the HTML of a table, without the columns that are empty throughout."""
    if not rows:
        return ""
    columns = dict.fromkeys(name for row in rows for name in row if row[name] is not None)
    head = "".join(f"<th>{escape(name)}</th>" for name in columns)
    body = ""
    for row in rows:
        cells = "".join(_render_cell(row.get(name)) for name in columns)
        body += f"<tr>{cells}</tr>"
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _render_cell(value: object) -> str:
    if value is None:
        return "<td></td>"
    if isinstance(value, float):
        return f"<td class=number>{value:.4g}</td>"
    if isinstance(value, int):
        return f"<td class=number>{value:,}</td>"
    return f"<td>{escape(str(value))}</td>"


def render_charts(charts: Mapping[str, str]) -> str:
    """Return HTML that embeds each named SVG chart as an image."""
    if not charts:
        return ""
    images = ""
    for name, svg in charts.items():
        encoded = base64.b64encode(svg.encode()).decode()
        images += f'<img alt="{escape(name)}" src="data:image/svg+xml;base64,{encoded}">'
    return f'<div class="charts">{images}</div>'


def render_legend(colours: Mapping[str, str]) -> str:
    """Return the HTML that pairs each name with the colour of its curves."""
    keys = "".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in colours.items()
    )
    return f'<p class="legend">{keys}</p>'
