"""Every private name of Inductor that the project uses. Its imports take seconds, so they wait."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

_LABELS = "source_fn_stack"  # Tracing carries this entry of `node.meta` to the ops it records.
_TORCHS_OWN = ("aten", "prims")
WRAPPER_ENTRY = "inductor_entry_cpp"
HEADERS = ("torch/csrc/inductor/cpp_wrapper/cpu.h", "torch/csrc/inductor/cpp_prefix.h", "sstream")
_VECTOR_BITS = {"AVX2": 256, "AVX512": 512}


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def decompositions() -> dict[Any, Any]:
    from torch._inductor import decomposition

    return dict(decomposition.select_decomp_table())


@dataclasses.dataclass
class _Element:
    """An integer in Inductor's loop body, with the operators that a tensor has."""

    value: Any
    dtype: torch.dtype

    def _apply(self, name: str, other: "_Element | int") -> "_Element":
        from torch._inductor.virtualized import ops

        operand = ops.constant(other, self.dtype) if isinstance(other, int) else other.value
        return _Element(getattr(ops, name)(self.value, operand), self.dtype)

    __add__ = functools.partialmethod(_apply, "add")
    __and__ = functools.partialmethod(_apply, "bitwise_and")
    __or__ = functools.partialmethod(_apply, "bitwise_or")
    __xor__ = functools.partialmethod(_apply, "bitwise_xor")
    __lshift__ = functools.partialmethod(_apply, "bitwise_left_shift")
    __rshift__ = functools.partialmethod(_apply, "bitwise_right_shift")


def lower_by_element(op: Any, formula: Callable[..., Sequence[Any]]) -> None:
    """Has Inductor compute each result of an integer op as `formula(*elements)`, in one piece."""
    from torch._inductor import ir, lowering

    def lower(*operands: Any) -> tuple[Any, ...]:
        like, loaders = operands[0], [operand.make_loader() for operand in operands]
        dtype, size = like.get_dtype(), list(like.get_size())

        def result(which: int) -> Any:
            def body(index: Any) -> Any:
                return formula(*(_Element(load(index), dtype) for load in loaders))[which].value

            create: Any = ir.Pointwise.create
            return create(device=like.get_device(), dtype=dtype, inner_fn=body, ranges=size)

        return tuple(map(result, range(len(op._schema.returns))))

    lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)(lower)


def lower_to_call(op: Any, symbol: str, declaration: str, in_python: Callable[..., Any]) -> None:
    """Has Inductor fill the dense result of `op(left, right, number)` by calling outside code.

    The C++ wrapper calls `symbol(out, left, right, number)`, which `declaration` declares, and the
    Python wrapper calls `in_python(left, right, number, out=out)`.
    """
    from torch._inductor import ir, lowering, select_algorithm
    from torch._inductor.virtualized import V

    class Call(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            if V.graph.cpp_wrapper:
                wrapper.header.writeline(declaration)
            super().codegen(wrapper)

    def lower(left: Any, right: Any, number: int) -> Any:
        result = V.graph.current_node.meta["val"]
        layout = ir.FixedLayout(result.device, result.dtype, list(result.shape))
        operands = [ir.ExternKernel.realize_input(x) for x in (left, right)]
        names: Any = {"python_kernel_name": f"extern_kernels.{symbol}", "cpp_kernel_name": symbol}
        return ir.TensorBox.create(Call(layout, operands, [number], **names))

    setattr(select_algorithm.extern_kernels, symbol, in_python)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(op)


def generates(op: Any) -> bool:
    """Whether Inductor writes the op's code itself, where it could call back into torch."""
    from torch._inductor import compile_fx, lowering  # noqa: F401  (It registers the matmuls.)

    return op in lowering.lowerings and op not in lowering.fallbacks


def sharing_launches() -> dict[str, Any]:
    """The options under which independent Triton kernels are launched as one."""
    from torch._inductor import config

    # Only later versions have these limits. That on memory takes updates in place for copies.
    limits = {"combo_kernel_max_num_nodes": 16, "combo_kernel_peak_memory_pct_threshold": None}
    return {"combo_kernels": True} | {k: v for k, v in limits.items() if hasattr(config, k)}


class Generated(NamedTuple):
    """A kernel takes its inputs as one list, and empties it."""

    kernel: Callable[[list[Any]], Sequence[Any]]
    source: str
    # The globals of the generated Python, where the results of `build` stand for C++ functions.
    namespace: dict[str, Any]
    # The result of `build` from which `on_tensors` can make the whole kernel, if there is one.
    wrapper: Any
    # Otherwise, what `load_artifacts` takes.
    artifacts: bytes | None


def compile_module(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: Any,
    options: dict[str, Any],
    build: Callable[[str, str], Callable[..., Any]],
) -> Generated:
    """Compiles a decomposed graph, through Inductor's disk cache.

    This enters below AOTAutograd, whose work is done already and whose wrappers cost time on
    every call. `build` takes a C++ source and the name of its entry, and need not wait.
    """
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V
    from torch.compiler._cache import CacheArtifactManager

    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))
    compile_fx._recursive_record_original_output_strides(module)
    context = torch._guards.TracingContext(mode)
    with (
        config.patch(options),
        V.set_fake_mode(mode),
        torch._guards.tracing(context),
        _building_with(build),
        _probing_quickly(),
        _calling_any_op(),
        config.patch({"triton.descriptive_names": "torch"}),
        _keyed_on_metadata(module.graph),
        CacheArtifactManager.with_fresh_cache(),
    ):
        compiled: Any = compile_fx.compile_fx_inner(
            module, inputs, is_inference=True, cpp_wrapper=options["cpp_wrapper"], layout_opt=False
        )
        kernel = compiled.current_callable
        namespace = getattr(kernel, "__globals__", {})
        # Only the generated Python passes constants.
        wrapper = None if compiled.constants else namespace.get("inductor_entry")
        saved = None if wrapper else torch.compiler.save_cache_artifacts()
    return Generated(kernel, compiled.source_code, namespace, wrapper, saved[0] if saved else None)


def load_artifacts(data: bytes) -> None:
    from torch._inductor import codecache  # noqa: F401  (It registers the kinds of artifact.)
    from torch.compiler._cache import CacheArtifactManager

    with CacheArtifactManager.with_fresh_cache():
        torch.compiler.load_cache_artifacts(data)


def label_kernels(node: torch.fx.Node, label: str) -> None:
    """Puts `label` in the name of each Triton kernel that computes a part of the node."""
    node.meta[_LABELS] = [(label, label)]


def _keyed_on_metadata(graph: torch.fx.Graph) -> Any:
    """The disk cache's key lacks kernels' labels, and what the fake kernels of custom ops give."""
    labels = [node.meta[_LABELS][0][0] for node in graph.nodes if _LABELS in node.meta]
    custom = (x for x in graph.nodes if getattr(x.target, "namespace", "aten") not in _TORCHS_OWN)
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in custom])
    types = [(x.shape, x.stride(), x.dtype) for x in values if isinstance(x, torch.Tensor)]
    compiler: Any = torch.compiler.config
    return compiler.patch(cache_key_tag=f"{compiler.cache_key_tag}{labels}{types}")


@contextlib.contextmanager
def _replaced(owner: type | ModuleType, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _calling_any_op() -> contextlib.AbstractContextManager[None]:
    """Where the variable CI is set, Inductor refuses to call an op that torch could decompose."""
    from torch._inductor import graph, lowering

    return _replaced(graph, "make_fallback", functools.partial(lowering.make_fallback, warn=False))


def _building_with(build: Callable[[str, str], Any]) -> contextlib.AbstractContextManager[None]:
    """Generated Python runs the C++ compiler as it is imported, and no option stops that."""
    from torch._inductor import codecache

    original = vars(codecache.CppCodeCache)["load_async"].__func__

    def load_async(cls: Any, /, source: str, device_type: str = "cpu", **options: Any) -> Any:
        entry = getattr(cls, "entry_function", None)
        if device_type != "cpu" or entry is None or options.get("extra_flags"):
            return original(cls, source, device_type, **options)
        module = ModuleType(entry)
        setattr(module, entry, build(source + (options.get("optimized_code") or ""), entry))
        return lambda: module

    return _replaced(codecache.CppCodeCache, "load_async", classmethod(load_async))


def _probing_quickly() -> contextlib.AbstractContextManager[None]:
    """Inductor builds and loads a library for each instruction set, which takes seconds each.

    That shows whether torch has the set's maths functions, which it must for a set that it uses
    itself. It is left to ask whether the compiler knows the flags.
    """
    from torch._inductor import cpp_builder, cpu_vec_isa

    thorough = cpu_vec_isa.VecISA.check_build

    def check_build(isa: Any, code: str) -> bool:
        if isa.bit_width() > _VECTOR_BITS.get(torch.backends.cpu.get_cpu_capability(), 0):
            return thorough(isa, code)
        flags = isa.build_arch_flags().split()
        command = [cpp_builder.get_cpp_compiler(), *flags, "-E", "-x", "c++", os.devnull]
        return subprocess.run(command, capture_output=True).returncode == 0

    return _replaced(cpu_vec_isa.VecISA, "check_build", check_build)


class Toolchain(NamedTuple):
    """Inductor's command lines, and the versions of the compiler and of torch's headers."""

    for_library: tuple[str, ...]
    for_header: tuple[str, ...]
    versions: tuple[str, int]

    def library(self, source: str, output: str) -> list[str]:
        return [{"SOURCE": source, "OUTPUT.so": output}.get(x, x) for x in self.for_library]

    def header(self, source: str, output: str) -> list[str]:
        words = (x.partition(".")[0] if x.startswith("OUTPUT.") else x for x in self.for_header)
        return [{"SOURCE": source, "OUTPUT": output}.get(x, x) for x in words]


def toolchain() -> Toolchain:
    from torch._inductor import config, cpp_builder, cpu_vec_isa

    def command(**step: Any) -> tuple[str, ...]:
        options = cpp_builder.CppTorchDeviceOptions(
            vec_isa=cpu_vec_isa.pick_vec_isa(), include_pytorch=True, device_type="cpu", **step
        )
        words = shlex.split(cpp_builder.CppBuilder("OUTPUT", "SOURCE", options).get_command_line())
        return tuple(word for word in words if word not in ("-g1", "-Wall", "-pedantic"))

    # With the option on, the wrapper's header would include much of torch that it does not need.
    with _probing_quickly(), config.patch(cpp_cache_precompile_headers=False):
        library, header = command(), command(precompiling=True)
    versions = (
        cpp_builder.get_compiler_version_info(library[0]),
        os.stat(torch.__file__).st_mtime_ns,
    )
    return Toolchain(library, header, versions)


def load_extension(name: str, path: str) -> ModuleType:
    """Loads one module of a library that Inductor wrote, with none of Inductor imported."""
    guards: Any = torch._C._dynamo.guards
    address = guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    return loader.create_module(importlib.machinery.ModuleSpec(name, loader, origin=path))


def on_tensors(entry: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Sequence[Any]]:
    """Makes a kernel of a C++ wrapper's entry."""
    aoti: Any = torch._C._aoti

    def kernel(inputs: list[Any]) -> Any:
        handles = aoti.unsafe_alloc_void_ptrs_from_tensors(inputs)
        inputs.clear()
        return aoti.alloc_tensors_by_stealing_from_void_ptrs(entry(handles))

    return kernel


def configuration(prefix: str = "") -> Any:
    from torch._inductor import config

    portable: Any = config.save_config_portable
    return sorted(item for item in portable().items() if item[0].startswith(prefix))


def caches_are_off() -> bool:
    from torch._inductor import config

    return bool(config.force_disable_caches)


def chosen_cache_folder() -> str | None:
    """Inductor's cache folder, if the user has named one. torch itself sets the variable too."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    named = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return os.path.abspath(named) if named and named != default_cache_dir() else None


def scratch_folder() -> str:
    """A place on this machine, beside Inductor's own precompiled headers."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.path.join(default_cache_dir(), "fntrainer_headers")
