"""Lowering a kernel and the functions that it calls: their variables, branches, calls, and what threads do together.

Functions keep their own registers. Arguments and results pass through a frame in local memory.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...cuda.binary import Origin
from . import matrices  # noqa: F401  (it adds to RULES, as do the modules that it imports)
from .code import RULES, Code, Flags, Label, Named, Numbered, Op, Shared, Site, Symbol, Value, lowers, size_of
from .memory import Pointer, load, pointer_at, store
from .syntax import WORD, Block, Function, Lacking, Module, Statement, Variable, bits_of, literal
from .table import entry_for

RESERVED_SHARED = 1024
"""A block's shared memory begins here, as on a GPU."""
_FRAME_ALIGNMENT, _STACK_FOR_RECURSION = 16, 8192
_DEPOT = "__local_depot"


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass
class Area:
    """A variable's place in shared or local memory. Dynamic shared memory has no size."""

    space: str
    symbol: str
    offset: int
    size: int | None
    roots: int


@dataclass
class Lowered:
    shared: Shared
    parameters: list[tuple[int, int]]
    """The offset and size of each."""
    areas: list[Area] = field(default_factory=list)
    roots: dict[str, int] = field(default_factory=dict)
    """Those of the module's variables."""
    dynamic_start: int = 0
    local_bytes: int = 0
    functions: list["FunctionCode"] = field(default_factory=list)
    """The kernel comes last: lanes that are in a call then go first, and catch up with the others."""
    returns: list[Label] = field(default_factory=list)


def lower(module: Module, name: str, addresses: Mapping[str, int], origins: Sequence[Origin]) -> Lowered:
    """`addresses` are those of the module's variables and functions. `origins` has one for each line of the PTX."""
    kernel, parameters, end = module.functions[name], [], 0
    for parameter in kernel.parameters:
        parameters.append((round_up(end, parameter.align), parameter.bytes))
        end = sum(parameters[-1])
    lowered = Lowered(Shared(round_up(end, 8)), parameters)
    functions = _reachable(module, kernel)
    names = _module_names(lowered, module, functions, addresses)
    taken = _address_taken(module, functions)
    entries, dispatch = {function.name: Label() for function in functions}, Label()
    for function in functions[::-1]:
        calls = _reachable(module, function)
        is_reentrant = function is not kernel and (
            function.name in taken or any(function.name in other.words for other in calls)
        )
        code = FunctionCode(lowered, names, origins, entries, {each: addresses[each] for each in taken}, is_reentrant)
        code.lower(function, None if function is kernel else dispatch)
        lowered.functions.append(code)
    stack = sum(code.most_bytes for code in lowered.functions[:-1])
    stack += _STACK_FOR_RECURSION if any(code.is_reentrant for code in lowered.functions) else 0
    lowered.local_bytes = round_up(lowered.functions[-1].most_bytes + stack, _FRAME_ALIGNMENT)
    own = max((area.offset + (area.size or 0) for area in lowered.areas if area.space == "local"), default=0)
    lowered.areas.append(Area("local", "the stack", own, lowered.local_bytes - own, 0))
    if lowered.returns:
        lowered.functions.insert(0, code := FunctionCode(lowered, {}, origins, {}, {}, False))
        code.place(dispatch)
        code.emit("pop", [number := Value(4)], immediate=4)
        code.branch_by(number, dict(enumerate(lowered.returns)))
    return lowered


def _reachable(module: Module, start: Function) -> list[Function]:
    """Also through the variables that hold functions' addresses."""
    found, seen = [start], {start.name}
    pending = sorted(start.words)
    for word in pending:
        if word not in seen and word in module.functions:
            found.append(module.functions[word])
            pending += sorted(found[-1].words)
        elif word not in seen and word in module.variables:
            pending += WORD.findall(module.variables[word].initial)
        seen.add(word)
    # A function's address may also come from the host or from another kernel.
    if any(".callprototype" in function.text for function in found):
        taken = _address_taken(module, list(module.functions.values()))
        found += [module.functions[name] for name in taken if name not in seen]
    return found


def _address_taken(module: Module, functions: Sequence[Function]) -> list[str]:
    words = [word for variable in module.variables.values() for word in WORD.findall(variable.initial)]
    words += [word for function in functions for word in re.findall(r"\bmov\.\w+\s[^,;]*,\s*([\w$]+)", function.text)]
    known = {function.name for function in functions if function.is_device_function}
    return sorted(known.intersection(words))


def _module_names(
    lowered: Lowered, module: Module, functions: list[Function], addresses: Mapping[str, int]
) -> dict[object, Named]:
    """Lays out the shared memory. A variable inside a function goes by its declaration, as its name may recur."""
    words, shared = set().union(*(function.words for function in functions)), lowered.shared
    names: dict[object, Named] = {}
    for name in sorted(words & addresses.keys()):
        lowered.roots[name] = shared.new_root()
        names[name] = Symbol("global", addresses[name], lowered.roots[name])
    inner = [variable for function in functions for variable in function.body.all_variables()]
    outer = [variable for variable in module.variables.values() if variable.name in words]
    variables, end = [variable for variable in outer + inner if variable.space == "shared"], RESERVED_SHARED
    for variable in (variable for variable in variables if variable.count):
        area = Area("shared", variable.name, round_up(end, variable.align), variable.bytes, shared.new_root())
        names[variable if variable in inner else variable.name] = Symbol("shared", area.offset, area.roots)
        lowered.areas.append(area)
        end = area.offset + variable.bytes
    dynamic = [variable for variable in variables if not variable.count]
    lowered.dynamic_start = round_up(end, max([16, *(variable.align for variable in dynamic)]))
    lowered.areas.append(
        area := Area(
            "shared", dynamic[0].name if len(dynamic) == 1 else "", lowered.dynamic_start, None, shared.new_root()
        )
    )
    return names | {
        variable if variable in inner else variable.name: Symbol("shared", area.offset, area.roots)
        for variable in dynamic
    }


def _frame_offsets(sizes: Sequence[int]) -> list[int]:
    """Of a function's results and parameters, and then of the rest of its frame."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, _FRAME_ALIGNMENT))
    return offsets


class FunctionCode(Code):
    def __init__(
        self,
        lowered: Lowered,
        names: Mapping[object, Named],
        origins: Sequence[Origin],
        entries: Mapping[str, Label],
        callable_by_address: Mapping[str, int],
        is_reentrant: bool,
    ) -> None:
        super().__init__(lowered.shared, {name: named for name, named in names.items() if isinstance(name, str)})
        self._lowered, self._declared, self._origins = lowered, names, origins
        self._entries, self._by_address, self.is_reentrant = entries, callable_by_address, is_reentrant
        self._end: Label | None = None
        self._top = self.most_bytes = 0
        self._sizes: dict[Named, int] = {}
        self._depot: dict[int, Area] = {}

    def lower(self, function: Function, dispatch: Label | None) -> None:
        """`dispatch` leads back to the caller. A kernel has none."""
        self.names["%carry"] = Value(4, 32)
        self.place(self._entries[function.name])
        if dispatch is None:
            for parameter, (offset, _) in zip(function.parameters, self._lowered.parameters, strict=True):
                self.names[parameter.name] = Symbol("kernel", offset)
            if len(self._entries) > 1:
                self.assign(self.shared.stack_pointer, 0, "u64")
            self._lower_block(function.body)
            self.emit("exit")
            return self._divide_depot()
        self._end, signature = Label(), [*function.results, *function.parameters]
        *offsets, self._top = _frame_offsets([variable.bytes for variable in signature])
        for variable, offset in zip(signature, offsets, strict=True):
            self.names[variable.name] = _register(variable) if variable.space == "reg" else Symbol("frame", offset)
            self._sizes[self.names[variable.name]] = variable.bytes
            if variable.space == "reg" and variable in function.parameters:
                self._pass(variable.name, offset, into_frame=False)
        self._lower_block(function.body)
        self.place(self._end)
        for variable, offset in zip(function.results, offsets, strict=False):
            if variable.space == "reg":
                self._pass(variable.name, offset, into_frame=True)
        self.emit("bra", immediate=dispatch)

    def _lower_block(self, block: Block) -> None:
        self.names, top = self.names.new_child({label: Label() for label in block.labels}), self._top
        self.names.update(block.tables)
        for variable in block.variables:
            self._declare(variable)
        self.most_bytes = max(self.most_bytes, self._top)
        for item in block.items:
            if isinstance(item, Statement):
                self._lower_statement(item)
            elif isinstance(item, Block):
                self._lower_block(item)
            elif isinstance(label := self.names[item], Label) and not item.startswith(("$L__tmp", "$L__func")):
                self.place(label)
        self.names, self._top = self.names.parents, top

    def _declare(self, variable: Variable) -> None:
        if variable.is_range:
            self.names[f"{variable.name}<"] = Numbered(lambda: _register(variable))
        elif variable.space == "reg":
            self.names[variable.name] = _register(variable)
        elif variable.space == "shared":
            self.names[variable.name] = self._declared[variable]
        elif variable.space in ("local", "param"):
            offset = round_up(self._top, max(variable.align, 8))
            is_kernels = self._end is None and variable.space == "local"
            symbol = Symbol("frame" if self._end else "local", offset, self.shared.new_root() if is_kernels else 0)
            self.names[variable.name], self._sizes[symbol], self._top = symbol, variable.bytes, offset + variable.bytes
            if is_kernels:
                self._lowered.areas.append(area := Area("local", variable.name, offset, variable.bytes, symbol.root))
                if variable.name.startswith(_DEPOT):
                    self._depot[0] = area

    def _lower_statement(self, statement: Statement) -> None:
        place, is_in_library = self._origins[statement.line - 1]
        self.site = Site(place, Flags.IN_LIBRARY if is_in_library else Flags.NONE)
        self.guard, self.is_negated = self.register(statement.guard) if statement.guard else None, statement.is_negated
        guard, first = self.guard, len(self.ops)
        try:
            if statement.name in ("call", "ret", "brx"):
                getattr(self, f"_{statement.name}")(statement)
            elif self._depot and statement.opcode == "add.u64" and statement.operands[1] == "%SPL":
                self._find_local_array(statement)
            elif rule := RULES.get(statement.name):
                rule(self, statement)
            else:
                raise Lacking
        except Lacking as lacking:
            del self.ops[first:]
            self.guard, self.is_negated = guard, statement.is_negated
            self.trap(f"unsupported {lacking.args[0] if lacking.args else f'the instruction {statement.opcode}'}")
        for op in self.ops[first:]:
            if isinstance(op, Op):
                op.statement = statement
        self.guard = None

    # The compiler puts all of a kernel's local arrays into one depot, and takes the address of each from %SPL.

    def _find_local_array(self, statement: Statement) -> None:
        offset, whole = literal(statement.operands[2]), self._depot[0]
        if offset is None:
            return RULES["add"](self, statement)
        if offset + 1 not in self._depot:
            self._depot[offset + 1] = replace(whole, offset=whole.offset + offset, roots=self.shared.new_root())
        area = self._depot[offset + 1]
        self.assign(statement.operands[0], self.shared.constant(8, area.offset, area.roots), "u64")

    def _divide_depot(self) -> None:
        if len(self._depot) > 1:
            whole, *arrays = (area for _, area in sorted(self._depot.items()))
            for array, end in zip(
                arrays, [*(area.offset for area in arrays[1:]), whole.offset + (whole.size or 0)], strict=True
            ):
                self._lowered.areas.insert(0, replace(array, size=end - array.offset))

    # Calls.

    def branch_by(self, value: Value, targets: Mapping[int, Label]) -> None:
        for number, label in targets.items():
            with self.only_if(self.op(f"setp.eq.u{8 * value.size}", value, number)):
                self.emit("bra", immediate=label)
        self.trap("bad jump")

    def _brx(self, statement: Statement) -> None:
        names = self.find(statement.operands[1])
        assert isinstance(names, list)
        self.branch_by(
            self.read_as(statement.operands[0], "u32"), {at: label_named(self, name) for at, name in enumerate(names)}
        )

    def _ret(self, statement: Statement) -> None:
        self.emit("bra" if self._end else "exit", immediate=self._end or 0)

    def _call(self, statement: Statement) -> None:
        operands = statement.operands if statement.operands[0][0] == "(" else ["()", *statement.operands]
        results, callee = self.elements(operands[0]), operands[1]
        arguments = self.elements(operands[2]) if operands[2:] and operands[2][0] == "(" else []
        pointer = self.find(callee)
        if callee not in self._entries and not isinstance(pointer, Value):
            return self._call_runtime(callee, results, arguments)
        after = Label()
        if self.guard:
            self.is_negated = not self.is_negated
            self.emit("bra", immediate=after)
            self.guard = None
        top, back = round_up(self._top, _FRAME_ALIGNMENT), Label()
        *offsets, end = _frame_offsets([self._bytes_of(text) for text in results + arguments])
        self.most_bytes = max(self.most_bytes, top + end)
        for text, offset in zip(arguments, offsets[len(results) :], strict=True):
            self._pass(text, top + offset, into_frame=True)
        self.emit("push", [], [len(self._lowered.returns)], 4)
        self._lowered.returns.append(back)
        self.assign(self.shared.stack_pointer, self.op("add.u64", self.shared.stack_pointer, top), "u64")
        if isinstance(pointer, Value):
            self.branch_by(pointer, {address: self._entries[name] for name, address in self._by_address.items()})
        else:
            self.emit("bra", immediate=self._entries[callee])
        self.place(back)
        self.assign(self.shared.stack_pointer, self.op("sub.u64", self.shared.stack_pointer, top), "u64")
        for text, offset in zip(results, offsets, strict=False):
            self._pass(text, top + offset, into_frame=False)
        self.place(after)

    def _bytes_of(self, text: str) -> int:
        named = self.find(text)
        return self._sizes[named] if isinstance(named, Symbol) else 8 * len(self.elements(text))

    def _pass(self, text: str, offset: int, into_frame: bool) -> None:
        """Between a register or a parameter, and that offset in this function's frame."""
        frame = Pointer("local", self.shared.stack_pointer, offset)
        if isinstance(self.find(text), Symbol):
            to, source = (frame, pointer_at(self, text, "param"))[:: 1 if into_frame else -1]
            for at in range(0, self._bytes_of(text), 4):
                store(
                    self,
                    replace(to, offset=to.offset + at),
                    32,
                    load(self, replace(source, offset=source.offset + at), 32),
                )
            return
        for at, element in enumerate(self.elements(text)):
            place = replace(frame, offset=offset + 8 * at if len(self.elements(text)) <= 2 else offset + 4 * at)
            value = self.read(element)
            size = value.size if isinstance(value, Value) else 8
            if into_frame:
                store(self, place, max(8 * size, 32), [self.op("selp.u32", 1, 0, value) if size == 1 else value])
            else:
                (value,) = load(self, place, max(8 * size, 32))
                self.assign(element, self.op("setp.ne.u32", value, 0) if size == 1 else value, "u64")

    def _call_runtime(self, name: str, results: list[str], arguments: list[str]) -> None:
        if name not in ("vprintf", "malloc", "free", "__assertfail"):
            raise Lacking(f"a call of {name}, which is not in the kernel's own file")
        values = [
            self.sized(
                load(self, pointer_at(self, text, "param"), 64)[0]
                if isinstance(self.find(text), Symbol)
                else self.read(text),
                8,
            )
            for text in arguments[:2]
        ]
        if name == "__assertfail":
            return self.trap("assertion", values[0])
        self.emit(name, returned := [Value(8)] if name == "malloc" else [], values)
        for text in results:
            store(self, pointer_at(self, text, "param"), 64 if returned else 32, returned or [0])


def _register(variable: Variable) -> Value | tuple[Value, ...]:
    bits = bits_of(variable.type)
    if bits == 128:
        return Value(8, 64), Value(8, 64)
    values = tuple(Value(size_of(variable.type), bits) for _ in range(variable.vector))
    return values if len(values) > 1 else values[0]


def label_named(code: Code, name: str) -> Label:
    if not isinstance(label := code.find(name), Label):
        raise Lacking
    return label


@lowers("bra")
def _branch(code: Code, statement: Statement) -> None:
    code.emit("bra", immediate=label_named(code, statement.operands[0]))


@lowers("exit trap brkpt")
def _stop(code: Code, statement: Statement) -> None:
    if statement.name == "exit":
        code.emit("exit")
    else:
        code.trap("trap")


# What threads do together.


def _assign_both(code: Code, targets: str, results: tuple[Value, Value]) -> None:
    for target, result in zip(targets.split("|"), results, strict=False):
        code.assign(target.strip(), result)


@lowers("shfl")
def _shuffle(code: Code, statement: Statement) -> None:
    operands = [code.read_as(text, "b32") for text in statement.operands[1:]]
    name = f"shfl.{statement.one_of('up', 'down', 'bfly', 'idx')}"
    _assign_both(code, statement.operands[0], code.together(name, _members(code, operands[3:]), *operands[:3]))


def _members(code: Code, given: Sequence[Value]) -> Value:
    """Without .sync, they are the lanes that happen to be there."""
    if given:
        return given[0]
    code.emit("activemask", [mask := Value(4)])
    return mask


@lowers("activemask")
def _active_mask(code: Code, statement: Statement) -> None:
    code.assign(statement.operands[0], _members(code, []))


@lowers("vote")
def _vote(code: Code, statement: Statement) -> None:
    target, vote, *members = statement.operands
    kind, offered = statement.one_of("any", "all", "uni"), code.op("selp.u32", 1, 0, code.read(vote))
    ballot, verdict = code.together(
        f"vote.{kind or 'any'}", _members(code, [code.read_as(m, "b32") for m in members]), offered
    )
    code.assign(target, verdict if kind else ballot)


@lowers("match redux")
def _combine(code: Code, statement: Statement) -> None:
    type_, (targets, value, members) = statement.types[0], statement.operands
    how = next(modifier for modifier in statement.modifiers if modifier != "sync")
    name = "redux" if statement.name == "redux" else f"match.{how}.{type_}"
    results = code.together(name, code.read_as(members, "b32"), code.read_as(value, type_))
    if name == "redux" and isinstance(op := code.ops[-1], Op):
        op.function = entry_for(f"{how}.{type_}").function
    _assign_both(code, targets, results)


@lowers("elect")
def _elect(code: Code, statement: Statement) -> None:
    _assign_both(code, statement.operands[0], code.together("elect", code.read_as(statement.operands[1], "b32")))


@lowers("bar barrier")
def _barrier(code: Code, statement: Statement) -> None:
    modifiers, operands = statement.modifiers, statement.operands
    if "warp" in modifiers:
        code.together("bar.warp", code.read_as(operands[0], "b32"))
    elif "cluster" in modifiers and "arrive" in modifiers:
        code.emit("barrier.cluster.arrive")
    elif "cluster" in modifiers:
        code.place(again := Label())
        code.emit("barrier.cluster.test", [passed := Value(1)])
        with code.only_if(code.op("not.pred", passed)):
            code.emit("bra", immediate=again)
    else:
        target, *numbers, vote = operands if "red" in modifiers else ["_", *operands, "0"]
        number, count = (code.read_as(text, "u32") for text in [*numbers, "0"][:2])
        op = code.emit("barrier", [], [number, count, code.read_as(vote, "pred")], int("arrive" not in modifiers))
        op.mode = statement.name == "bar" or "aligned" in modifiers
        if "red" in modifiers:
            code.emit("barrier.votes", [votes := Value(4), voters := Value(4)])
            if how := statement.one_of("and", "or"):
                votes = code.op("setp.eq.u32", votes, voters) if how == "and" else code.op("setp.ne.u32", votes, 0)
            code.assign(target, votes)
