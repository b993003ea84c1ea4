"""TTIR in MLIR's generic text form, which is the same in every Triton version, and how C holds its element types."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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
    outer_loop: int
    """The number of the outermost loop around it, if there is one."""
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

    def operations(self, within: Sequence[Op] = ()) -> Iterator[Op]:
        """Those of the kernel, or those `within` some, with the functions that they call."""
        pending = list(within or [self.kernel])
        while pending:
            yield (op := pending.pop())
            if op.kind == "call":
                pending.append(self.functions[op.string("callee")])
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
        self.loop_depth = self.outer_loop = 0

    def module(self) -> Op:
        return self.operation(next(self.lines))

    def operation(self, line: str) -> Op:
        head = _HEAD.match(line)
        if head is None:
            raise ValueError(f"not TTIR in generic form: {line}")
        operands = [self.use(name) for name in _split(head["operands"])]
        op = Op(head["name"], operands, _split(head["successors"] or ""), self.loop_depth, self.outer_loop)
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
        self.outer_loop += repeats and not self.loop_depth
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


# TTIR's element types and how C holds them. Floats narrower than 32 bits are computed as `float` and rounded after
# every operation, which is what torch does.

_BITS = {
    **{"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64},
    **{"f8E5M2": 8, "f8E4M3FN": 8, "bf16": 16, "f16": 16, "f32": 32, "f64": 64},
}


class NotLowered(Exception):
    """Something that cannot be said in C. The kernel then runs as PTX."""


@dataclass(frozen=True)
class Element:
    name: str
    bits: int
    pointee: Element | None = None

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.name[0] in "fb"

    @property
    def is_narrow(self) -> bool:
        return self.is_float and self.bits < 32

    @property
    def ctype(self) -> str:
        """The type that arithmetic is done in. A pointer is an address."""
        if self.is_float:
            return "f64" if self.bits == 64 else "f32"
        return "i64" if self.pointee else self.name

    @property
    def stored(self) -> str:
        """The type in memory."""
        return self.unsigned if self.is_narrow else self.ctype

    @property
    def unsigned(self) -> str:
        return f"u{self.bytes * 8}"

    def from_bits(self, bits: str) -> str:
        return f"{self.name}_value({bits})" if self.is_float else f"({self.ctype})({bits})"

    def to_bits(self, value: str) -> str:
        return f"{self.name}_bits({value})" if self.is_float else f"({self.unsigned})({value})"

    def unpack(self, stored: str) -> str:
        return self.from_bits(stored) if self.is_narrow else stored

    def pack(self, value: str) -> str:
        return self.to_bits(value) if self.is_narrow else value

    def rounded(self, value: str) -> str:
        if self.is_narrow:
            return f"{self.name}_round({value})"
        return f"({value}) & 1" if self.bits == 1 else value

    def literal(self, text: str) -> str:
        if text in ("true", "false"):
            return str(int(text == "true"))
        if not self.is_float:
            value = int(text, 0)
            return f"({self.ctype}){value % 2**64}ULL" if not 0 <= value < 2**31 else f"({self.ctype}){value}"
        if text.startswith("0x"):  # how MLIR prints what has no short decimal form
            return self.from_bits(f"{text}ULL")
        return self.rounded(f"({text}{'' if self.bits == 64 else 'f'})")


@functools.cache
def element(name: str) -> Element:
    if pointer := re.fullmatch(r"!tt\.ptr<(.*?)(, [^<>]*)?>", name):
        return Element("pointer", 64, element(pointer[1]))
    if name not in _BITS:
        raise NotLowered(f"the type {name}")
    return Element(name, _BITS[name])
