"""The compiler that Triton sees: NVIDIA's options and front end, with our own stages after TTIR."""

import functools
import hashlib
import linecache
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from ...errors import Unsupported
from ...locations import Location
from ..limits import CAPABILITY, WARP_SIZE
from .context import NotLoweredAt
from .ir import Module
from .lower import lower


class FalseCudaTarget(GPUTarget):
    """Under the stand-in for torch.cuda, code that asks Triton is told of NVIDIA's back end too."""


TARGET = GPUTarget("kernellab_cpu", CAPABILITY, WARP_SIZE)
FALSE_CUDA_TARGET = FalseCudaTarget("cuda", CAPABILITY, WARP_SIZE)
# Nothing uses it, but a persistent kernel's wrapper divides by it.
_SHARED_BYTES = 1024
# Below 90, Triton itself rewrites tensor descriptors into plain pointers.
_TTIR_CAPABILITY = 80


class CpuBackend(CUDABackend):
    def __init__(self, target: GPUTarget) -> None:
        super().__init__(target)
        # Triton caches the C. The library is cached by that text, so edits that do not change it need no build.
        self.binary_ext = "c"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == TARGET.backend or isinstance(target, FalseCudaTarget)

    @staticmethod
    def get_int_specialization(argument: Any, **options: Any) -> str:
        """The C makes no use of divisibility, so one build serves every size."""
        return ""

    get_tensor_specialization = get_int_specialization

    def parse_options(self, options: dict[str, Any]) -> Any:
        """The C never fuses, so Triton's warning that its default will change does not apply."""
        return super().parse_options({**options, "enable_fp_fusion": False})

    def hash(self) -> str:
        return f"{_own_source_hash()}-{self.target.backend}"

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def add_stages(self, stages: dict[str, Any], options: Any, language: Any) -> None:
        if language.name != "TRITON":
            raise Unsupported("Gluon kernels need a GPU.")
        stages["ttir"] = functools.partial(self._make_ttir, options)
        stages["c"] = _make_c

    def _make_ttir(self, options: Any, module: Any, metadata: dict[str, Any]) -> Any:
        metadata["needs_allocator"] = "tt.make_tensor_descriptor" in module.str_nodebug()
        try:
            return self.make_ttir(module, metadata, options, _TTIR_CAPABILITY)
        except RuntimeError:  # Triton cannot make pointers of a descriptor's 16-bit minimum or maximum
            parsed = Module(generic_form(module))
            for op in parsed.operations():
                if op.kind == "descriptor_reduce":
                    raise _unsupported("this reduction into a descriptor", *parsed.source_line(op)) from None
            raise


def generic_form(module: Any) -> str:
    """The bindings have no switch for it, but MLIR prints a module that fails verification in generic form.

    An attribute without a dialect prefix makes it fail.
    """
    module.set_attr("generic", ir.builder(module.context).get_bool_attr(True))
    return str(module.str())


def _make_c(module: Any, metadata: dict[str, Any]) -> bytes:
    metadata.update(name=module.get_entry_func_name(), shared=_SHARED_BYTES, warp_size=WARP_SIZE, target=TARGET)
    ttir = generic_form(module)
    try:
        lowered = lower(ttir)
    except NotLoweredAt as error:
        raise _unsupported(error.what, error.file, error.line) from None
    sites = [{**site, "text": linecache.getline(site["file"], site["line"])} for site in lowered.sites]
    metadata.update(sites=sites, written=lowered.written, read=lowered.read, makes_pointers=lowered.makes_pointers)
    return lowered.source.encode()


def _unsupported(what: str, file: str, line: int) -> Unsupported:
    return Unsupported(f"Without a GPU, kernellab cannot run {what}.\n{Location.in_file(file, line)}")


@functools.cache
def _own_source_hash() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
