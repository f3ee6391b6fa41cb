"""HTML in which text stays text."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup. Every other value is escaped on its way into the page."""


def tag(name: str, *children: object, kind: str = "", **attributes: object) -> Html:
    """`kind` is the class. An underscore in an attribute's name stands for a hyphen."""
    inner = "".join(c if isinstance(c, Html) else escape(str(c)) for c in children)
    attributes = ({"class": kind} if kind else {}) | attributes
    pairs = "".join(f' {k.replace("_", "-")}="{escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{pairs}>{inner}</{name}>")


def table(head: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    """Each cell carries its heading, for narrow screens, where a wide table's rows are cards."""
    lines = [tag("tr", *(tag("th", cell) for cell in head))]
    for row in rows:
        cells = zip(head, ("-" if cell is None else cell for cell in row), strict=True)
        lines.append(tag("tr", *(tag("td", cell, data_label=label) for label, cell in cells)))
    return tag(
        "div", tag("table", *lines, kind=kind), kind="table wide" if len(head) > 2 else "table"
    )


def folded(title: str, *children: object, kind: str = "", **attributes: object) -> Html:
    return tag("details", tag("summary", title), *children, kind=kind, **attributes)
