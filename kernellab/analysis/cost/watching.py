"""Looking on as operators run."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else torch imports its compiler, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would fall back to eager."""
        return True
