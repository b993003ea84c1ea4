"""Putting an exception from a user's code into words, with their lines and none of ours."""

import errno
import os
import re
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..cuda import ptxas
from ..errors import CompileError, KernelFault, KernelLabError, Unsupported
from ..locations import Location, is_users, jit_functions, users_lines
from .source import describe_syntax_error

NEEDS_PROCESSES = "This uses torch.distributed. It runs under %bench --ranks processes, where the problem has a mesh."

_GPU_LIBRARIES = {"triton", "cuda", "cudnn", "cupy", "cutlass", "flash_attn", "flashinfer", "tilelang", "tvm_ffi"}
_BUILD_TOOLS = {
    "verify_ninja_availability": "ninja (pip install ninja)",
    "_join_cuda_home": "the CUDA toolkit",
    "_get_cuda_arch_flags": "a GPU that it knows",
}
_RESOURCES = {
    "shared memory": ("bytes of shared memory", "Use smaller blocks, or fewer num_stages."),
    "tensor memory": ("columns of tensor memory", "Use smaller blocks, or fewer num_stages."),
    "threads": ("threads in a block", "Use fewer num_warps, or a lower maxnreg."),
}
_NO_CPU_VERSION = re.compile(r"Could not run '(.+?)' with arguments from the 'CPU' backend")
_NO_GPU = re.compile(
    r"CUDA error: (CUDA driver version is insufficient|no CUDA-capable device)|Found no NVIDIA driver"
    r"|If capturable=True, params and state_steps must be on supported devices"
)
# As Triton, ptxas and torch say it.
_NO_HARDWARE = re.compile(
    r"type \w+ not supported in this architecture|only supported on CUDA devices with compute capability"
    r"|(e4m3|e5m2|e2m1|bf16).*(requires \.target|not supported on \.target)"
)
_MAX_MESSAGE = 2000


def translate(error: BaseException) -> KernelLabError | None:
    """Our own error for one that is about building, or about this machine. None for any other."""
    if isinstance(error, KernelLabError):
        return error
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        place = Location.in_file(error.filename, error.lineno, (error.offset or 1) - 1)
        return CompileError(describe_syntax_error(error, place))
    if _is_triton_error(error):
        return CompileError(_describe_triton_error(error, [frame for frame, _ in frames]))
    if type(error).__module__ == "triton.runtime.errors" and (refusal := _refusal(error)):
        return refusal
    if isinstance(error, ModuleNotFoundError) and (library := (error.name or "").partition(".")[0]) in _GPU_LIBRARIES:
        advice = (
            " On Linux, `pip install triton` gets it. PyTorch kernels work everywhere."
            if error.name == "triton"
            else ""
        )
        return Unsupported(f"This needs {error.name or library}, which is not installed.{advice}\n{_lines_of(error)}")
    if isinstance(error, NotImplementedError) and (missing := _NO_CPU_VERSION.match(str(error))):
        return Unsupported(f"torch has no CPU version of {missing[1]}.\n{_lines_of(error)}")
    if frames and (tool := _missing_build_tool(frames[-1][0].f_code.co_name)):
        advice = "CUDA in a cell or .cu file of its own is built by kernellab instead."
        return Unsupported(f"To build this, torch needs {tool}, which it did not find. {advice}\n{_lines_of(error)}")
    if frames and frames[-1][0].f_code.co_name == "_get_default_group":
        return Unsupported(
            f"{NEEDS_PROCESSES} To know its rank, run need only take a parameter `rank`.\n{_lines_of(error)}"
        )
    if (frames and _needs_gpu(frames[-1][0])) or _only_a_gpu_would_do(error):
        return Unsupported(f"This needs a real GPU: on a CPU, kernellab has no stand-in for it.\n{_lines_of(error)}")
    if isinstance(error, RuntimeError) and str(error).startswith("Creating a new Tensor subclass"):
        advice = "Make it with as_subclass."
        return Unsupported(f"While kernellab watches torch, that cannot call a subclass of Tensor. {advice}")
    if _is_of_the_cpu_compiler(error):
        reason = str(error).strip().partition("\n")[0][:_MAX_MESSAGE]
        return Unsupported(f"torch.compile cannot build this for the CPU, which says nothing of a GPU. {reason}")
    return None


def describe(error: BaseException) -> str:
    if ours := translate(error):
        return str(ours).rstrip()
    what = f"It called exit({error.code!r})." if isinstance(error, SystemExit) else _headline(error)
    return "\n".join([f"{what}\n{_lines_of(error)}".rstrip(), *map(str, getattr(error, "__notes__", ()))])


@contextmanager
def errors_in_users_terms() -> Iterator[None]:
    try:
        yield
    except KernelLabError:
        raise
    except Exception as error:
        if ours := translate(error):
            raise ours from None
        # The exception stays as it is, but a notebook shows only the user's own lines.
        shown, notes = describe(error), vars(error).setdefault("__notes__", [])
        known = len(notes)  # a caller may add more
        vars(error).setdefault("_render_traceback_", lambda: [shown, *notes[known:]])
        raise


def refuses_training(message: str) -> bool:
    """A backward that was left out on purpose, or what autograd cannot follow, such as `out=` or an update in place."""
    return bool(re.match(r".*(NotImplementedError|automatic differentiation|that requires grad)", message))


def lacks_hardware(message: str) -> bool:
    return bool(_NO_HARDWARE.search(message))


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    # On a CPU, torch has no exception type for it.
    from_torch = type(error) is RuntimeError and "DefaultCPUAllocator: can't allocate memory" in str(error)
    from_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return from_torch or from_system or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _lines_of(error: BaseException) -> str:
    return users_lines((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))


def _headline(error: BaseException) -> str:
    text = str(error).strip().replace("dynamic_func()", "the Triton kernel")
    text = text if len(text) <= _MAX_MESSAGE else text[:_MAX_MESSAGE] + " …"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _missing_build_tool(raised_in: str) -> str | None:
    """What is missing, judged by the function of torch.utils.cpp_extension that raised."""
    if raised_in == "_run_ninja_build":
        compiler = (os.environ.get("CXX", "").split() or ["c++"])[0]
        return None if shutil.which(compiler) else f"the compiler {compiler}"
    return _BUILD_TOOLS.get(raised_in)


def _needs_gpu(frame: FrameType) -> bool:
    """Whether the frame is in a part of torch.cuda that is not emulated."""
    is_torchs = frame.f_globals.get("__name__") in ("torch.cuda", "torch.cuda._utils", "torch._utils")
    return is_torchs and frame.f_code.co_name in ("_lazy_init", "_get_device_index", "_exchange_device")


def _only_a_gpu_would_do(error: BaseException) -> bool:
    if not (isinstance(error, RuntimeError | AssertionError) and _NO_GPU.match(str(error))):
        return False
    import torch

    return not torch.cuda.is_initialized()


def _is_of_the_cpu_compiler(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    import torch

    from ..compat import is_compilers_failure

    return is_compilers_failure(error) and not torch.cuda.is_initialized()


def _refusal(error: Any) -> KernelLabError | None:
    if type(error).__name__ == "PTXASError":
        return CompileError(f"ptxas refuses this kernel: {ptxas.reasons(str(error))}\n{_lines_of(error)}")
    if type(error).__name__ != "OutOfResources":
        return None
    unit, advice = _RESOURCES.get(error.name, (error.name, "Use smaller blocks."))
    return KernelFault(
        f"This launch needs {error.required:,} {unit}, and {getattr(error, 'gpu', 'this GPU')} allows {error.limit:,}."
        f"\n{_lines_of(error)}\n{advice}"
    )


def _is_triton_error(error: BaseException | None) -> bool:
    return type(error).__module__ == "triton.compiler.errors" and hasattr(error, "node")


def _describe_triton_error(error: Any, frames: list[FrameType]) -> str:
    """Triton counts lines from the function's `def`, and wraps an error once for each call that led to it."""
    selves = (frame.f_locals.get("self") for frame in frames)
    kernel = next((value for value in selves if hasattr(value, "raw_src")), None)
    functions = {function.src: function for function in jit_functions(kernel)} if kernel is not None else {}
    places, message = [], ""
    while _is_triton_error(error):
        function = functions.get(error.src)
        if function is not None and hasattr(error.node, "lineno") and is_users(function.fn.__code__.co_filename):
            decorators, header = next(
                (n, text) for n, text in enumerate(function.raw_src) if text.lstrip().startswith("def ")
            )
            line = function.starting_line_number + decorators + error.node.lineno - 1
            column = error.node.col_offset + len(header) - len(header.lstrip())
            places.append(str(Location.in_file(function.fn.__code__.co_filename, line, column)))
        is_assertion = type(error).__name__ == "CompileTimeAssertionFailure"
        message = f"tl.static_assert failed. {error.error_message}" if is_assertion else error.error_message or message
        last, error = error, error.__cause__
    message = message or (_headline(error) if error else "")
    return "\n".join([f"Triton cannot compile this: {message.strip()}", *(places or [str(last)])])
