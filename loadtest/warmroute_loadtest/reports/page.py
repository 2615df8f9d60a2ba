"""A report as one HTML file, which runs no script and loads nothing."""

from importlib import resources

import jinja2

from warmroute_loadtest.reports.document import Document
from warmroute_loadtest.reports.plots import as_figure


def as_html(document: Document) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page: str = template.render(document=document, as_figure=as_figure)
    return page
