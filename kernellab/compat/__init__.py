"""Every private name of torch's that kernellab uses. Triton's are in `compat.triton`.

Any release may drop one, so each is looked up by its path and none is imported. One that is gone raises Unsupported
when it is used, and only the feature that uses it fails. One that is there is the object itself, and costs nothing.
"""

import ctypes
import functools
import operator
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from types import FunctionType
from typing import Any

import torch

from ..errors import Unsupported

# Looking names up. A path is "module:attribute", as `pkgutil.resolve_name` takes it.

PATHS: list[str] = []
"""All that `find` and `find_later` were given."""


class _Missing(type):
    """In place of a name that is gone. It is a class, so that it can also be subclassed, or passed to `isinstance`."""

    path: str

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise lacking(cls.path)

    def __instancecheck__(cls, value: Any) -> bool:
        raise lacking(cls.path)


def lacking(path: str) -> Unsupported:
    name = path.replace(":", ".")
    library = name.partition(".")[0]
    return Unsupported(
        f"This needs {name}, which {library} {sys.modules[library].__version__} does not have. "
        f"Upgrade kernellab, or install an earlier {library}."
    )


def find(path: str, fallback: Any = None) -> Any:
    """`fallback` is a public way to do the same, which is slower."""
    try:
        return find_later(path)()
    except Unsupported:
        return fallback or _Missing("Missing", (), {"path": path})


def find_later(path: str) -> Callable[[], Any]:
    """For a name whose module is slow to import, or that is replaced at run time. Each call looks it up."""
    PATHS.append(path)

    def look_up() -> Any:
        try:
            return pkgutil.resolve_name(path)
        except AttributeError:
            raise lacking(path) from None
        except ModuleNotFoundError as error:
            if not path.startswith(error.name or ""):  # it is there, and needs a package that is not
                raise
            raise lacking(path) from None

    return look_up


def member(path: str) -> Callable[[Any], Any]:
    """Reads an attribute of an instance. The path ends in the class and the attribute."""
    get = operator.attrgetter(path.rpartition(".")[2])

    def read(instance: Any) -> Any:
        try:
            return get(instance)
        except AttributeError:
            raise lacking(path) from None

    return read


def exists(*found: Any) -> bool:
    return not any(isinstance(value, _Missing) for value in found)


# Nested tuples, lists and dicts.

tree_flatten = find("torch.utils._pytree:tree_flatten")
tree_unflatten = find("torch.utils._pytree:tree_unflatten")
tree_leaves = find("torch.utils._pytree:tree_leaves")
tree_map = find("torch.utils._pytree:tree_map")
tree_map_only = find("torch.utils._pytree:tree_map_only")

# Modes.

_DispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
without_function_modes = find("torch:_C.DisableTorchFunction")
count_dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
active_fake_mode = find("torch._guards:active_fake_mode", lambda: None)
"""Not None while a compiler, such as Helion's, traces with fake tensors."""
function_modes = find("torch.overrides:_get_current_function_mode_stack")
DeviceMode = find("torch.utils._device:DeviceContext")
"""The function mode behind `with torch.device(…)` and `set_default_device`."""
device_constructors = find("torch.utils._device:_device_constructors")


class EagerMode(_DispatchMode):
    """The base of kernellab's dispatch modes."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__torch_dispatch__" in vars(cls) and exists(_SKIP):  # else a compiled function would have it traced
            hide_from_compiler(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else torch imports its compiler, which takes seconds."""
        return False


# Operators and the dispatcher.

backward_pass = find("torch:_C._current_graph_task_id", lambda: -1)
"""The number of the one that is running, or -1."""
is_wrapped = find("torch:_C._functorch.is_functorch_wrapped_tensor", lambda _: False)
"""As a tensor is under `vmap`, where it has no storage."""
Overload: Any = type(torch.ops.aten.mm.default)
OverloadPacket: Any = type(torch.ops.aten.mm)
CustomOperator = find("torch._library.custom_ops:CustomOpDef")
overload_of_custom = member("torch._library.custom_ops:CustomOpDef._opoverload")
schema_of = member("torch._ops:OpOverload._schema")
operator_names = find("torch:_C._dispatch_get_all_op_names")
has_kernel = find("torch:_C._dispatch_has_kernel")
has_kernel_for = find("torch:_C._dispatch_has_kernel_for_dispatch_key")
_dispatch_key = find("torch:_C._parse_dispatch_key")
_kernel_caller = member("torch._ops:OpOverload._op_dk")
_is_excluded = find("torch:_C._dispatch_tls_is_dispatch_key_excluded")
_autograd_key = find("torch:_C.DispatchKey.AutogradFunctionality")

read_scalar = find("torch:ops.aten._local_scalar_dense.default")
efficient_attention = find("torch:ops.aten._scaled_dot_product_efficient_attention")
fused_adam = find("torch:ops.aten._fused_adam_")
fused_lstm_cell = find_later("torch:ops.aten._thnn_fused_lstm_cell.default")
fused_gru_cell = find_later("torch:ops.aten._thnn_fused_gru_cell.default")
fused_lstm_cell_backward = find_later("torch:ops.aten._thnn_fused_lstm_cell_backward_impl.default")
fused_gru_cell_backward = find_later("torch:ops.aten._thnn_fused_gru_cell_backward.default")
operator_infos = find_later("torch.testing._internal.common_methods_invocations:op_db")


def takes_device(overload: Any) -> bool:
    """Whether it makes a tensor on the device that a keyword names."""
    return any(argument.name == "device" and argument.kwarg_only for argument in schema_of(overload).arguments)


def call_kernel(overload: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Run the kernel that an operator has under a dispatch key, such as "CompositeImplicitAutograd"."""
    return _kernel_caller(overload)(_dispatch_key(key), *args, **kwargs)


def is_below_autograd() -> bool:
    if not exists(_autograd_key):
        raise lacking(_autograd_key.path)
    return bool(_is_excluded(_autograd_key))


# Tensors, modules and autograd.

version_of = member("torch:Tensor._version")
is_functorch_wrapped = find("torch:_C._functorch.is_functorch_wrapped_tensor")
with_module_state = find("torch.nn.utils.stateless:_reparametrize_module")
module_call = find_later("torch.nn:Module._call_impl")
_hook_tables = [member(f"torch.nn:Module._{kind}_hooks") for kind in ("forward", "forward_pre", "backward")]
_backward_pass_id = find("torch:_C._current_graph_task_id")
_storage_address = member("torch:UntypedStorage._cdata")
_storage_use_count = find("torch:_C._storage_Use_Count")
_COLLECTIVES = "torch.distributed._functional_collectives"
_pending_tensor_type = find_later(f"{_COLLECTIVES}:AsyncCollectiveTensor")


def has_hooks(module: torch.nn.Module) -> bool:
    return any(table(module) for table in _hook_tables)


def is_in_backward() -> bool:
    return bool(_backward_pass_id() != -1)


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_storage_use_count(_storage_address(storage))) - 1  # the Python object is one user


def awaited(value: Any) -> Any:
    """torch's functional collectives return a subclass of Tensor, which waits only when it is first read."""
    if _COLLECTIVES not in sys.modules:
        return value
    return tree_map_only(_pending_tensor_type(), lambda tensor: tensor.wait(), value)


# Global switches. The public setter for mkldnn's precision sets the generic one, so precisions have no fallback.

get_fp32_precision = find("torch:_C._get_fp32_precision_getter")
set_fp32_precision = find("torch:_C._set_fp32_precision_setter")
set_deterministic = find("torch:_C._set_deterministic_algorithms", torch.use_deterministic_algorithms)
_device_state = find("torch:_GLOBAL_DEVICE_CONTEXT")


def default_device() -> torch.device | None:
    """None if none was set. torch's own function then says "cpu", and setting that would slow every call down."""
    if not exists(_device_state):
        raise lacking(_device_state.path)
    mode = getattr(_device_state, "device_context", None)
    return mode.device if mode else None


# The profiler.

ProfilerMark = find("torch._C._profiler:_RecordFunctionFast")
is_profiling = find("torch:_C._autograd._profiler_enabled")
toggle_profiling = find("torch.autograd:_toggle_collection_dynamic")

# CUDA, and what the stand-in for it has to tell TorchScript and the extension builder.

GPU_SLEEP = "_sleep"
"""Its name in `torch.cuda`."""
gpu_sleep = find(f"torch.cuda:{GPU_SLEEP}")
raw_stream = find("torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
find_script_builtin = find("torch.jit._builtins:_find_builtin")
register_script_builtin = find("torch.jit._builtins:_register_builtin")
_EXTENSIONS = "torch.utils.cpp_extension"
_build_extension = find_later(f"{_EXTENSIONS}:_jit_compile")


def wrap_extension_builder(wrap: Callable[[Any], Any]) -> None:
    """For good. Its module is too slow to import for every run, so this waits until something else imports it."""

    def replace() -> None:
        with suppress(Unsupported):  # torch itself will say what it misses for CUDA
            setattr(sys.modules[_EXTENSIONS], _build_extension().__name__, wrap(_build_extension()))

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            spec = PathFinder.find_spec(name, path) if name == _EXTENSIONS else None
            if spec and spec.loader:
                run = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (run(module), replace())  # type: ignore[method-assign, assignment, func-returns-value]
            return spec

    if _EXTENSIONS in sys.modules:
        replace()
    else:
        sys.meta_path.insert(0, Finder())


# Operators, as C++ sees them.

_matches_schema = find("torch:_C._check_schema_allow_fake_script_object")


def is_dispatched(overload: Any) -> bool:
    """TorchScript has further overloads, such as the sum of two lists."""
    return bool(has_kernel(overload.name()))


def takes(overload: Any, named: dict[str, Any]) -> bool:
    try:
        return bool(_matches_schema(schema_of(overload), **named))
    except RuntimeError:
        return False


# The pool of threads that torch computes on. Emulated kernels use it too, as a second pool would fight it.

_native_file = find_later("torch:_C.__file__")


@functools.cache
def openmp() -> ctypes.CDLL | None:
    """Looking symbols up through torch finds whichever OpenMP library it was built with, if any."""
    library = ctypes.CDLL(_native_file())
    return library if hasattr(library, "GOMP_parallel") and hasattr(library, "omp_get_thread_num") else None


@functools.cache
def parallel_address() -> int | None:
    """That of GOMP_parallel, which runs a C function on every thread."""
    library = openmp()
    return None if library is None else ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value


# torch.compile. Its tracer, Dynamo, takes over a second to import, and nothing here imports it.

COMPILER_PACKAGE = "torch._inductor"
_DYNAMO = "torch._dynamo"
_on_compile_start = find_later(f"{_DYNAMO}.callback:callback_handler.register_start_callback")
_on_compile_end = find_later(f"{_DYNAMO}.callback:callback_handler.register_end_callback")
_RECOMPILE_LIMITS = {
    name: find_later(f"{_DYNAMO}.config:{name}") for name in ("recompile_limit", "accumulated_recompile_limit")
}
_traced_functions = find_later(f"{_DYNAMO}.trace_rules:get_torch_obj_rule_map")
_forget_traced_methods = find_later(f"{_DYNAMO}.trace_rules:get_tensor_method.cache_clear")
_stance = find_later(f"{_DYNAMO}.eval_frame:_stance")
_set_strategy = find("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = find("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = find("torch:_C._dynamo.eval_frame._FrameAction.SKIP")
_disable_on_first_call = find("torch:_disable_dynamo")
_decompositions = find_later("torch._decomp:global_decomposition_table")
_DISABLED_VERSION = "__dynamo_disable"


def is_compiler_loaded() -> bool:
    return _DYNAMO in sys.modules


def is_in_compiled_function() -> bool:
    if not is_compiler_loaded() or _stance().stance == "force_eager":
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == f"{_DYNAMO}.eval_frame" for frame, _ in frames)


def prepare_compiler(on_start: Callable[..., None], on_end: Callable[..., None]) -> None:
    """For timing compiled code, once the compiler is loaded. The callbacks are called around each compilation."""
    for name, look_up in _RECOMPILE_LIMITS.items():
        look_up()
        # After eight shapes torch would fall back to eager in silence, and a sweep would time that instead.
        setattr(sys.modules[f"{_DYNAMO}.config"], name, sys.maxsize)
    _on_compile_start()(on_start)
    _on_compile_end()(on_end)


def hide_from_compiler(function: Any) -> None:
    """It is then run as it is, with all that it calls. Unlike `torch.compiler.disable`, this imports nothing."""
    if not exists(_SKIP):
        raise lacking(_SKIP.path)
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))


def trace_like(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Have the compiler treat the first function of each pair as it treats the second.

    It lists torch's functions once, on import. The list is added to, as making it anew would lose torch's additions.
    """
    if is_compiler_loaded():
        rules = _traced_functions()()
        for function, model in pairs:
            if model in rules:
                rules.setdefault(function, rules[model])
        _forget_traced_methods()()


_inductor_error = find_later("torch._inductor.exc:InductorError")
_tracers_error = find_later("torch._dynamo.exc:InternalTorchDynamoError")


def is_compilers_failure(error: BaseException) -> bool:
    """Whether torch.compile failed to make code for a function, or broke down while it traced one."""
    with suppress(Unsupported):
        return is_compiler_loaded() and isinstance(error, (_inductor_error(), _tracers_error()))
    return False


@contextmanager
def without_compiler(on_meta: bool = False) -> Iterator[None]:
    """Compiled functions run eagerly in here, so that modes see their operators.

    Many operators on meta tensors import the compiler, only to switch it off around themselves, and keep the result on
    the function. With `on_meta` they find the function itself there. If torch changes that, they are only slower.
    """
    if is_compiler_loaded():
        with torch.compiler.set_stance("force_eager"):
            yield
        return
    functions = _disabling_meta_functions() if on_meta else []
    for function in functions:
        vars(function)[_DISABLED_VERSION] = function
    try:
        yield
    finally:
        for function in functions:
            vars(function).pop(_DISABLED_VERSION, None)


@functools.cache
def _disabling_meta_functions() -> list[Any]:
    """Those that `torch._disable_dynamo` wraps, found from torch's decompositions through wrappers and closures."""
    try:
        wrapper_code = _disable_on_first_call(lambda: None).__code__
        pending = [function for table in _decompositions().values() for function in table.values()]
    except Unsupported:
        return []
    seen, wrapped = set(), []
    while pending:
        if type(function := pending.pop()) is FunctionType and function not in seen:
            seen.add(function)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    pending.append(value := cell.cell_contents)
                    if function.__code__ is wrapper_code and type(value) is FunctionType:
                        wrapped.append(value)
    return wrapped


# Operators of `torch.library.custom_op`.

CustomOperator = find("torch.library:CustomOpDef")
_custom_operators = find_later("torch._library.custom_ops:OPDEFS")
_backward_of, _kernels_of = (member(f"torch.library:CustomOpDef.{name}") for name in ("_backward_fn", "_backend_fns"))


def custom_operator(name: str) -> Any:
    return _custom_operators().get(name)


def lacks_backward(node: Any) -> bool:
    """Whether a node of autograd's is that of such an operator, and would only raise."""
    operators = dict(_custom_operators())
    lacking = (name.replace("::", "_") for name, each in operators.items() if _backward_of(each) is None)
    return any(node.name() == f"GeneratedBackwardFor_{name}_defaultBackward" for name in lacking)


def lend_cuda_kernels_to_cpu() -> None:
    """For each such operator that has a kernel for CUDA and no other."""
    for each in list(_custom_operators().values()):
        if (kernels := _kernels_of(each)).keys() == {"cuda"}:
            each.register_kernel("cpu", kernels["cuda"])
