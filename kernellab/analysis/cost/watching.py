"""Looking on as operators run."""

from ...modes import EagerMode


class Watcher(EagerMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would fall back to eager."""
        return True
