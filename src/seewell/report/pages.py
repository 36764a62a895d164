"""Writes self-contained pages, in which users' text is never markup."""

from pathlib import Path

import jinja2

from seewell.atomic import write_whole

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("seewell.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: object) -> None:
    """A browser that is reloading the page never finds half of it."""
    text = _TEMPLATES.get_template(template).render(values)
    write_whole(path, lambda new: new.write_text(text, "utf-8", errors="backslashreplace"))
