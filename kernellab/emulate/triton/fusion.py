"""Which results to keep in a buffer, and which to work out again in each loop that reads them."""

from .elementwise import KINDS, is_costly
from .ir import Op, Ref
from .values import Value

_FUSED = KINDS | {"expand_dims", "trans", "split", "join"}
_WORTH_KEEPING = 5
_LARGEST_RECIPE = 200


class Fusion:
    def __init__(self) -> None:
        self._readers: dict[Ref, frozenset[object]] = {}

    def should_keep(self, ref: Ref, value: Value) -> bool:
        if value.cost > _LARGEST_RECIPE:
            return True
        # Offsets and masks are mostly read a row at a time, and never element by element.
        return value.holds_data and value.cost >= _WORTH_KEEPING and len(self._loops_reading(ref)) > 1

    def _loops_reading(self, ref: Ref) -> frozenset[object]:
        """Up to two of the loops in which the value would be worked out."""
        pending = [ref]
        while pending:  # not recursive: an unrolled kernel's chains are longer than Python's stack
            current = pending[-1]
            later = [r for user in current.users if user.kind in _FUSED for r in user.results if r not in self._readers]
            if later:
                pending += later
                continue
            readers = {reader for user in current.users for reader in self._through(current, user)}
            self._readers[pending.pop()] = frozenset(list(readers)[:2])
        return self._readers[ref]

    def _through(self, ref: Ref, user: Op) -> frozenset[object]:
        if user.loop_depth > ref.loop_depth or user.kind == "broadcast":
            return frozenset([user, "repeatedly"])
        if user.kind not in _FUSED:
            return frozenset([user])
        readers = frozenset().union(*(self._readers[result] for result in user.results))
        return frozenset([user]) if is_costly(user) and len(readers) > 1 else readers
