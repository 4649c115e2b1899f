"""The parts of a page, and how they become one file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from markupsafe import Markup

from ngu.run.display import printable
from ngu.run.folder import replace_text


@dataclass(frozen=True)
class Picture:
    uri: str
    description: str
    tab: str | None = None  # of the pictures in a section that have one, only one shows at a time


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Excerpt:
    summary: str
    parts: Sequence[tuple[str, str]]  # each text under its heading


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    legend: dict[str, str] = field(default_factory=dict)  # name: colour
    pictures: Sequence[Picture] = ()
    table: Table | None = None
    excerpts: Sequence[Excerpt] = ()


def write_page(path: Path, title: str, lead: str, sections: Sequence[Section]) -> None:
    def shown(value: object) -> object:
        return printable(value) if isinstance(value, str) and type(value) is not Markup else value

    environment = jinja2.Environment(autoescape=True, finalize=shown, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text())
    replace_text(path, template.render(title=title, lead=lead, sections=sections))
