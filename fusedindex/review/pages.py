"""Rendering a template, with its style sheets and scripts inlined, to one HTML file."""

import hashlib
from base64 import b64encode
from importlib.resources import files
from os import PathLike
from pathlib import Path

from fusedindex.errors import InputError
from fusedindex.io.output_file import open_atomically, validate_output_path

_PAGE_SUFFIXES = (".html", ".htm")


def validate_page_path(path: str | PathLike[str]) -> Path:
    """Return `path` if a page can be written there. Its suffix shows that it is not an input."""
    page_path = Path(path)
    if page_path.suffix.lower() not in _PAGE_SUFFIXES:
        raise InputError(f"the path of a review page must end in .html, not {str(path)!r}")
    validate_output_path(page_path, inputs=())
    return page_path


def write_page(path: Path, name: str, **context: object) -> None:
    """Replace `path` atomically with the assets called `name`, rendered with `context`."""
    import jinja2  # only this function needs it, and `link` imports the module

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = _read_asset("page.css") + _read_asset(f"{name}.css")
    script = _read_asset("page.js") + _read_asset(f"{name}.js")
    html = environment.get_template(f"{name}.html").render(
        context, style=style, script=script, policy=_build_security_policy(style, script)
    )
    with open_atomically(path) as file:
        file.write(html.encode(errors="replace"))


def _read_asset(file_name: str) -> str:
    return files("fusedindex.review").joinpath("assets", file_name).read_text("utf-8")


def _build_security_policy(style: str, script: str) -> str:
    """Return a Content-Security-Policy that allows `style`, `script` and embedded images alone."""
    style_hash, script_hash = (
        b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script)
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
