"""TTIR in MLIR's generic text form, which is the same in every Triton version while its bindings are not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .elements import Element, element

_STRING = r'"(?:[^"\\]|\\.)*"'
_HEAD = re.compile(
    r'(?:(?P<results>%[^=]*) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?:\[(?P<successors>[^]]*)\])?'
)
_TAIL = re.compile(r"(?P<attributes>.*) : \(.*?\) -> (?P<types>.*?) loc\((?P<location>.*)\)")


@dataclass(eq=False)
class Ref:
    """An SSA value."""

    type: str = ""
    producer: Op | None = None
    users: list[Op] = field(default_factory=list)
    loop_depth: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = re.match(r"tensor<((?:\d+x)*)", self.type)
        return tuple(int(size) for size in sizes[1].split("x")[:-1]) if sizes else ()

    @property
    def element(self) -> Element:
        tensor = re.fullmatch(r"tensor<(?:\d+x)*(.*)>", self.type)
        return element(tensor[1] if tensor else self.type)


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[Ref] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Ref]
    successors: list[str]
    loop_depth: int
    results: list[Ref] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    attributes: str = ""
    location: str = ""

    @property
    def kind(self) -> str:
        """The name without its dialect."""
        return self.name.partition(".")[2]

    @property
    def result(self) -> Ref:
        return self.results[0]

    def attribute(self, name: str) -> str:
        """An attribute's text without its type; empty if there is none."""
        for found in re.finditer(rf"(\w+) = (@?{_STRING}|\w+<[^>]*>|[^\s,}}]+)", self.attributes):
            if found[1] == name:
                return found[2]
        return ""

    def integer(self, name: str) -> int:
        return int(self.attribute(name))

    def integers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"-?\d+", self.attribute(name).partition(":")[2])]

    def string(self, name: str) -> str:
        return _unescape(self.attribute(name).removeprefix("@"))


class Module:
    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        root = _Parser(line for line in lines if not line.startswith("#")).module()
        self.functions = {op.string("sym_name"): op for op in root.regions[0][0].ops if op.name == "tt.func"}
        self.kernel = next(op for op in self.functions.values() if op.string("sym_visibility") != "private")

    def operations(self) -> Iterator[Op]:
        pending = list(self.functions.values())
        while pending:
            yield (op := pending.pop())
            pending += [inner for region in op.regions for block in region for inner in block.ops]

    def source_line(self, op: Op) -> tuple[str, int]:
        """The file and line in the user's code: for an operation inside `tl.sum`, the line that calls it."""
        frames = [(_unescape(file), int(line)) for file, line in self._frames(op.location)]
        return next((frame for frame in frames if "/triton/language/" not in frame[0]), ("the kernel", 0))

    def _frames(self, location: str) -> Iterator[tuple[str, str]]:
        for file, line, alias in re.findall(rf"({_STRING})(?::(\d+))?|(#loc\d*)", location):
            if alias:
                yield from self._frames(self._aliases[alias])
            elif line:
                yield file, line


class _Parser:
    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.scopes: list[dict[str, Ref]] = [{}]
        self.used_early: dict[str, Ref] = {}  # a block can use what a later one defines
        self.loop_depth = 0

    def module(self) -> Op:
        return self.operation(next(self.lines))

    def operation(self, line: str) -> Op:
        head = _HEAD.match(line)
        if head is None:
            raise ValueError(f"not TTIR in generic form: {line}")
        operands = [self.use(name) for name in _split(head["operands"])]
        op = Op(head["name"], operands, _split(head["successors"] or ""), self.loop_depth)
        for operand in operands:
            operand.users.append(op)
        rest = line[head.end() :]
        if rest.endswith("({"):
            rest = rest.removesuffix("({") + self.regions(op)
        tail = _TAIL.fullmatch(rest)
        if tail is None:
            raise ValueError(f"not TTIR in generic form: {line}")
        op.attributes, op.location = tail["attributes"], tail["location"]
        types = _split(tail["types"][1:-1] if tail["types"].startswith("(") else tail["types"])
        names = []
        for group in _split(head["results"] or ""):
            name, _, count = group.partition(":")
            names += [f"{name}#{position}" for position in range(int(count))] if count else [name]
        op.results = [self.define(name, type_, op) for name, type_ in zip(names, types, strict=True)]
        return op

    def regions(self, op: Op) -> str:
        """Read the operation's regions, and return the text that follows them."""
        repeats = op.name in ("scf.for", "scf.while")
        self.loop_depth += repeats
        while True:
            blocks: list[Block] = []
            self.scopes.append({})
            while not (line := next(self.lines)).startswith("}"):
                if line.startswith("^"):
                    blocks.append(self.block(line))
                    continue
                blocks = blocks or [Block()]
                blocks[-1].ops.append(self.operation(line))
            self.scopes.pop()
            op.regions.append(blocks)
            if line != "}, {":
                self.loop_depth -= repeats
                return line.removeprefix("})")

    def block(self, line: str) -> Block:
        label = re.split(r"[(:]", line, maxsplit=1)[0]
        arguments = re.findall(r"(%[\w.$-]+): (.*?) loc\(", re.sub(_STRING, "", line))
        return Block(label, [self.define(name, type_, None) for name, type_ in arguments])

    def define(self, name: str, type_: str, producer: Op | None) -> Ref:
        ref = self.scopes[-1][name] = self.used_early.pop(name, Ref())
        ref.type, ref.producer, ref.loop_depth = type_, producer, self.loop_depth
        return ref

    def use(self, name: str) -> Ref:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        return self.used_early.setdefault(name, Ref())


def _split(text: str) -> list[str]:
    """Split at the commas that are not inside angle brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _unescape(text: str) -> str:
    """MLIR writes a byte as a backslash and two hex digits."""
    body = text[1:-1] if text.startswith('"') else text
    raw = re.sub(rb"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), body.encode())
    return raw.decode(errors="replace")
