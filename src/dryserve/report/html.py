"""`report.html`: one file that needs no network."""

import os

from dryserve.report.files import write_files
from dryserve.report.page import Json, render
from dryserve.report.search_page import search_page


def write_search_report(search: Json, path: str | os.PathLike[str]) -> None:
    write_files({os.fspath(path): render(search_page(search))})
