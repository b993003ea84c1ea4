"""Finding one's way in C++ text. Blanking keeps every offset, so a place found in the blanked text fits the real."""

import re
from collections.abc import Iterator

_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?(?:\*/|\Z)
      | \b(?:u8|[uUL])?R"([^\s()\\]*)\(.*?\)\1" | "(?:\\.|[^"\\\n])*" | (?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'""",
    re.S | re.X,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.M)
_INCLUDE = re.compile(r'[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]')
_BRACKET = re.compile(r"[()\[\]{}]")


def spaces(text: str) -> str:
    """Line breaks stay, and so do the backslashes that continue a macro over them."""
    return re.sub(r"[^\n\\]|\\(?!\n)", " ", text)


def blank(text: str) -> str:
    """The text without comments, and with its strings emptied."""

    def emptied(found: re.Match[str]) -> str:
        whole = found[0]
        return spaces(whole) if whole[0] == "/" else f"{whole[-1]}{spaces(whole[1:-1])}{whole[-1]}"

    return _one_branch_of_brackets(_COMMENT_OR_LITERAL.sub(emptied, text))


def comments(text: str) -> Iterator[re.Match[str]]:
    return (found for found in _COMMENT_OR_LITERAL.finditer(text) if found[0][0] == "/")


def directives(code: str) -> Iterator[re.Match[str]]:
    """Group 1 is the word after the `#`."""
    return _DIRECTIVE.finditer(code)


def without_directives(code: str) -> str:
    return _DIRECTIVE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), code)


def includes(text: str) -> Iterator[re.Match[str]]:
    """Group 1 is the opening quote or bracket, and group 2 the file."""
    return filter(None, (_INCLUDE.match(text, found.start()) for found in directives(blank(text))))


def closing(code: str, opening: int) -> int | None:
    """The offset of the bracket that closes the one at `opening`."""
    depth = 0
    for found in _BRACKET.finditer(code, opening):
        depth += 1 if found[0] in "([{" else -1
        if depth == 0:
            return found.start()
    return None


def is_balanced(code: str) -> bool:
    return all(code.count(left) == code.count(right) for left, right in ("()", "[]", "{}"))


def outside_brackets(code: str, start: int = 0) -> Iterator[tuple[int, int]]:
    """The offsets that are in no round, square or curly brackets, each with its depth in angle brackets."""
    at, depth = start, 0
    while at < len(code):
        if code[at] in "([{":
            at = closing(code, at) or len(code)
        elif code.startswith(("<<", "<=", "->"), at):
            at += 1
        else:
            depth += (code[at] == "<") - (code[at] == ">")
            yield at, depth
        at += 1


def split_list(code: str) -> list[tuple[int, str]]:
    """The items of a list of parameters, with their offsets."""
    commas = [at for at, depth in outside_brackets(code) if code[at] == "," and depth <= 0]
    starts, ends = [0, *(comma + 1 for comma in commas)], [*commas, len(code)]
    return [(start, code[start:end]) for start, end in zip(starts, ends, strict=True) if code[start:end].strip()]


def _one_branch_of_brackets(code: str) -> str:
    """Where `#if` and `#else` each open the same function, only the first one's brackets count."""
    branches: list[int | None] = []
    for found in directives(code):
        if found[1].startswith("if"):
            branches.append(None)
        elif found[1].startswith(("el", "endif")) and branches:
            start, end = branches.pop(), found.start()
            if start is not None and not is_balanced(code[start:end]):
                code = code[:start] + _BRACKET.sub(" ", code[start:end]) + code[end:]
            if found[1] != "endif":
                branches.append(found.end())
    return code
