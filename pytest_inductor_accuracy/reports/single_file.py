"""Joins a page's template, styles, scripts and data into one file that needs no network."""

import base64
import hashlib
import json
import math
from pathlib import Path
from string import Template
from typing import Any

_PAGES = Path(__file__).with_name("pages")
_KEY_LENGTH = 10


def render_page(name: str, data: dict[str, Any]) -> str:
    """The scripts insert `data` as text, never as markup, and no other script may run."""
    script = '"use strict";\n' + _joined(name, "*.js")
    return Template((_PAGES / "shared/frame.html").read_text(encoding="utf-8")).substitute(
        body=_joined(name, "body.html"),
        style=_joined(name, "*.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def link_key(*identity: str) -> str:
    """Names a part of a page in links, by what it is. Its rank would change with the results."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:_KEY_LENGTH]


def number(value: float | None, digits: int = 5) -> float | str | None:
    """Rounded. What is not finite becomes a string, as JSON has no such number."""
    if value is None:
        return None
    return float(f"{value:.{digits}g}") if math.isfinite(value) else "Infinity"


def _joined(name: str, pattern: str) -> str:
    """A page's main.js comes last, since it starts the rest."""
    own = sorted((_PAGES / name).glob(pattern), key=lambda file: (file.stem == "main", file.name))
    files = [*sorted((_PAGES / "shared").glob(pattern)), *own]
    return "\n".join(file.read_text(encoding="utf-8") for file in files)
