"""The Jinja templates of the pages. Text from users is escaped in all of them."""

import base64
import hashlib
import html
import numbers
import re
from pathlib import Path
from typing import Any

import jinja2

from rackbook.report.columns import cell

TEMPLATES = Path(__file__).with_name("templates")


def is_number(value: Any) -> bool:
    """Whether a value is aligned to the right: a number, with or without a unit."""
    return isinstance(value, numbers.Real) or bool(re.fullmatch(r"\W{0,2}[\d.,]+ ?\S*", str(value)))


def sentence(text: str) -> str:
    """Convert text to HTML, with anything in backticks shown as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text, quote=False))


def sha256(text: str) -> str:
    """The hash with which a page's security policy allows its one script."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


FILTERS = {"cell": cell, "is_number": is_number, "sentence": sentence, "sha256": sha256}
templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(FILTERS)


def render_part(macro: str, *arguments: Any) -> str:
    return str(getattr(templates.get_template("parts.html").module, macro)(*arguments))
