"""A notebook's Markdown, math and HTML, made into HTML that runs nothing and fetches nothing."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nh3
from latex2mathml.converter import convert
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

_MATH_TAGS = """math menclose merror mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace
    msqrt mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"""
_ATTRIBUTES = """accent accentunder align alt class colspan columnalign columnspacing depth display displaystyle fence
    form height href largeop linethickness lspace mathvariant maxsize minsize movablelimits notation open rowspacing
    rowspan rspace scriptlevel separator src start stretchy style title width"""
_HEADINGS = {f"h{level}": {"id"} for level in range(1, 7)}
_FETCHING_STYLE = re.compile(r"url|image|src|import|\\", re.I)
_IS_REMOTE = re.compile(r"\s*([a-z][\w+.-]*:)?//", re.I)
_LINK = re.compile(r"\s*(https?:|mailto:|#|[^:]*$)", re.I)
_CHECKBOX = re.compile(r'<input [^>]*type="checkbox"[^>]*>')
_MAX_IMAGE_BYTES = 20_000_000
_WRAPPERS = {"equation": "{}", "displaymath": "{}", "gather": r"\begin{{matrix}}{}\end{{matrix}}"}


def markdown(text: str, folder: Path, attachments: Mapping[str, Any] | None = None) -> str:
    renderer = _Renderer(escape=False, exclude_anchor_links=True)
    html = MarkdownWithMath(renderer=renderer).render(text)
    return inert(_CHECKBOX.sub(lambda box: "☑ " if "checked" in box[0] else "☐ ", html), folder, attachments)


def inert(html: str, folder: Path, attachments: Mapping[str, Any] | None = None) -> str:
    """Local images are taken in. The page's security policy is a second line behind this."""

    def filtered(tag: str, name: str, value: str) -> str | None:
        if name == "src":
            return _image(value, folder, attachments or {}) if tag == "img" else None
        if name == "href":
            return value if tag == "a" and _LINK.match(value) else None
        return None if name == "style" and _FETCHING_STYLE.search(value) else value

    return nh3.clean(
        html,
        tags=nh3.ALLOWED_TAGS | {"tfoot", *_MATH_TAGS.split()},
        attributes={"*": set(_ATTRIBUTES.split()), **_HEADINGS},
        attribute_filter=filtered,
        url_schemes={"http", "https", "mailto", "data", "attachment"},
    )


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _image(address: str, folder: Path, attachments: Mapping[str, Any]) -> str | None:
    if address.startswith("data:image/"):
        return address
    if address.startswith("attachment:"):
        forms = attachments.get(unquote(address.removeprefix("attachment:")), {})
        return next((f"data:{kind};base64,{data}" for kind, data in forms.items() if kind.startswith("image/")), None)
    file = folder / unquote(address)
    kind = mimetypes.guess_type(file.name)[0] or ""
    with suppress(OSError, ValueError):
        is_local_image = kind.startswith("image/") and not _IS_REMOTE.match(address) and file.is_file()
        if is_local_image and file.stat().st_size <= _MAX_IMAGE_BYTES:
            return data_uri(kind, file.read_bytes())
    return None


def _math(latex: str, display: str) -> str:
    try:
        # latex2mathml aligns and does not number this one.
        return str(convert(re.sub(r"\{(aligned|align|split)\}", "{align*}", latex), display=display))
    except Exception:  # it has a dozen of its own, with no common base
        return f"<code>{escape(latex)}</code>"


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _math(body, "inline")

    def block_math(self, body: str) -> str:
        return _math(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        wrapper = _WRAPPERS.get(name.rstrip("*"))
        return _math(wrapper.format(body) if wrapper else rf"\begin{{{name}}}{body}\end{{{name}}}", "block")

    def image(self, text: str, url: str, title: str | None = None) -> str:
        """`text` is HTML already."""
        if _IS_REMOTE.match(url):
            return f'<a href="{escape(url)}">[image: {text or escape(url)}]</a>'
        return f'<img src="{escape(url)}" alt="{escape(text)}">'
