"""Writes the report: one page that needs no other file, and beside it each figure and table by itself."""

import base64
import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_manifest, require_unused, write_manifest
from data_pipeline.storage.files import names_in, remove_file, write_bytes
from data_pipeline.storage.paths import require_writable
from robertax.studies.tables import as_text, columns_of, printable

_OPENING = b'<!DOCTYPE html>\n<html lang="en" data-made-by="robertax">'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPEN_ROWS = 30  # A longer table is folded away.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1080px;
  margin: 0 auto; padding: 24px 20px 64px; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin-top: 44px; padding-bottom: 4px; border-bottom: 1px solid #d5dae1 }
nav { display: flex; flex-wrap: wrap; gap: 0 20px } a { color: #1f62b0 }
figure, details { margin: 24px 0 } img { max-width: 100% } figcaption, summary { font-weight: 600 }
summary { cursor: pointer } .scrolls { overflow-x: auto } footer { margin-top: 40px; color: #5d6877 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin-top: 6px }
th, td { padding: 3px 10px; text-align: right; overflow-wrap: normal }
th { border-bottom: 1px solid #8b95a3 } td { white-space: nowrap }
th:first-child, td:first-child { text-align: left } tr:nth-child(even) { background: #f4f6f9 }
.finding, .warning { padding: 8px 14px; border-left: 4px solid }
.finding { border-color: #1f62b0; background: #eef4fb; font-size: 17px }
.warning { border-color: #d08700; background: #fff7e6; margin: 6px 0 }
"""


class Chart(NamedTuple):
    name: str
    caption: str
    figure: Figure


class Table(NamedTuple):
    name: str
    caption: str | None  # Without one, it is only a file.
    rows: Sequence[Json]


class Remark(NamedTuple):
    kind: str  # finding, warning or plain
    text: str


class Section(NamedTuple):
    title: str
    parts: Sequence[Chart | Table | Remark]


@contextmanager
def drawing() -> Iterator[None]:
    """A name is drawn as it is, dollar signs and all. On the page, the browser's fonts draw it."""
    wide = [name for name in sorted(get_font_names()) if "Sans CJK" in name][:1]
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    style |= {"font.family": ["DejaVu Sans", *wide, "sans-serif"], "svg.hashsalt": "robertax"}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def files_folder(page: Path) -> Path:
    """Only an earlier report is ever replaced."""
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UserError(f"--out {page} must name a web page, such as report.html")
    if page.exists():
        with page.open("rb") as file:
            if file.read(len(_OPENING)) != _OPENING:
                raise UserError(f"{page} is not a report of robertax, and stays: choose another --out")
    folder = page.with_name(f"{page.stem}-files")
    require_writable(page.parent)
    if read_manifest(folder).get("kind") != "report":
        require_unused(folder)
    return folder


def write_page(page: Path, sections: Sequence[Section]) -> Json:
    folder, files, body = files_folder(page), dict[str, bytes](), Element("body")
    _add(body, "h1", page.stem)
    contents = _add(body, "nav")
    for number, section in enumerate(sections, 1):
        _add(contents, "a", section.title, href=f"#section-{number}")
        _add(body, "h2", section.title, id=f"section-{number}")
        for part in section.parts:
            if isinstance(part, Remark):
                _add(body, "p", part.text, **{"class": part.kind})
            elif isinstance(part, Chart):
                files[f"{number}-{part.name}.png"] = _rendered(part.figure, "png")
                _add_chart(body, part)
            elif part.rows:
                files[f"{number}-{part.name}.csv"] = _as_csv(part.rows)
                if part.caption:
                    _add_table(body, part)
    _add(body, "footer", f"Made by robertax. The figures as PNG and the numbers as CSV are in {folder.name}.")
    head = Element("head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"})
    _add(head, "title", page.stem)
    SubElement(head, "style").text = _STYLE

    stale = set(read_manifest(folder).get("written", [])) & set(names_in(folder)) - set(files)
    for name in stale:
        remove_file(folder / name)
    write_manifest(folder, "report", written=list(files))
    for name, content in files.items():
        write_bytes(folder / name, content)
    parts = (tostring(part, "unicode", method="html").encode() for part in (head, body))
    write_bytes(page, b"".join([_OPENING, *parts, b"</html>\n"]))
    return {
        "out": str(page),
        "folder": str(folder),
        "figures": [name for name in files if name.endswith(".png")],
        "tables": [name for name in files if name.endswith(".csv")],
    }


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    """All text comes through here, and the tree escapes it."""
    element = SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text)
    return element


def _add_chart(body: Element, chart: Chart) -> None:
    figure, drawn = _add(body, "figure"), base64.b64encode(_rendered(chart.figure, "svg")).decode()
    _add(figure, "figcaption", chart.caption)
    _add(figure, "img", alt=chart.caption).set("src", f"data:image/svg+xml;base64,{drawn}")


def _add_table(body: Element, table: Table) -> None:
    details = _add(body, "details", **({"open": ""} if len(table.rows) <= _OPEN_ROWS else {}))
    _add(details, "summary", table.caption or "")
    grid = _add(_add(details, "div", **{"class": "scrolls"}), "table")
    for number, cells in enumerate(as_text(table.rows)):
        row = _add(grid, "tr")
        for text in cells:
            _add(row, "td" if number else "th", text)


def _rendered(figure: Figure, format: str) -> bytes:
    figure.savefig(drawn := io.BytesIO(), format=format, dpi=130, metadata={"Date": None})
    figure.set_layout_engine("none")  # It takes most of the time, and need not be worked out twice.
    return drawn.getvalue()


def _as_csv(rows: Sequence[Json]) -> bytes:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        return re.sub(r"^(?=\s*[=+@-])", "'", printable(value)) if isinstance(value, str) else value

    names, text = columns_of(rows), io.StringIO()
    csv.writer(text).writerows([map(cell, names), *([cell(row.get(name)) for name in names] for row in rows)])
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel misreads names that are not ASCII.
