"""Chooses each CPU matmul's kernel by its shape: matmul.cpp where that beats MKL's.

It serves the regions that the pass `cpu_matmul` has marked. The
choice is never made by timing, since ranks and resumed runs must round alike.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fntrainer.ir.primitives import Codegen, primitive
from fntrainer.ops import _grouped
from fntrainer.runtime.backends import _inductor_api, cpp

aten = torch.ops.aten

# The kernel splits only one dimension among threads, which would starve many of them.
_MOST_THREADS = 4
# Below so many multiplications, waking a thread costs more than it saves.
_SERIAL_WORK = 2**17
_SYMBOL = "aoti_torch_fntrainer_matmul_out"


def preferred_in(decompositions: dict[Any, Any]) -> dict[Any, Any]:
    """Inductor's decompositions, with the matmuls that suit the kernel sent to it."""
    declaration = f'extern "C" int32_t {_SYMBOL}(void*, void*, void*, int64_t);'
    _inductor_api.lower_to_call(_MATMUL, _SYMBOL, declaration, _multiply)

    def mm(left: Tensor, right: Tensor) -> Any:
        # A result of few columns, as LoRA's first is, suits once it is transposed.
        if right.shape[1] < 16 and _suits(left, right, *right.shape, len(left)):
            return mm(right.T, left.T).T
        if not _suits(left, right, *left.shape, right.shape[1]):
            return decompositions[aten.mm.default](left, right)
        serial = left.numel() * right.shape[1] < _SERIAL_WORK
        return _MATMUL(left, right, 1 if serial else torch.get_num_threads())

    def product(rows: Tensor, matrices: Tensor, ends: Tensor, transposed: bool, _: int) -> Any:
        if not _suits(rows, matrices, *rows.shape, matrices.shape[1 if transposed else 2]):
            return NotImplemented
        return _PRODUCT(rows, matrices.mT if transposed else matrices, ends)

    def outer(left: Tensor, right: Tensor, ends: Tensor, _: int) -> Any:
        suits = _suits(left, right, *left.shape, right.shape[1])
        return _OUTER(left, right, ends) if suits else NotImplemented

    return decompositions | {aten.mm.default: mm, _grouped.PRODUCT: product, _grouped.OUTER: outer}


def _suits(left: Tensor, right: Tensor, *sizes: int) -> bool:
    """The last of `sizes` is the result's columns."""
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and min(sizes) >= 8
        and sizes[-1] % 16 == 0
        and torch.get_num_threads() <= _MOST_THREADS
    )


def build_for(graph: Graph) -> cpp.Code | None:
    """Begins to build the kernel if a decomposed graph uses it. It must load before the graph's."""
    is_used = any(node.target in (_MATMUL, _PRODUCT, _OUTER) for node in graph.nodes)
    return _code() if is_used else None


def is_called_in(source: str) -> bool:
    return _SYMBOL in source


def library() -> Any:
    return _code().result()


@functools.cache
def _code() -> cpp.Code:
    return cpp.Code(Path(__file__).with_suffix(".cpp").read_text())


class _Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("down", ctypes.c_int64), ("across", ctypes.c_int64))


def _call(name: str, out: Tensor, left: Tensor, right: Tensor, *numbers: int) -> Tensor:
    matrices = (_Matrix(x.data_ptr(), *x.stride()[-2:]) for x in (left, right))
    function = getattr(library(), f"fntrainer_{name}")
    function(ctypes.c_void_p(out.data_ptr()), *matrices, *map(ctypes.c_int64, numbers))
    return out


def _multiply(left: Tensor, right: Tensor, threads: int, *, out: Tensor) -> None:
    _call("matmul", out, left, right, *out.shape, left.shape[1], threads)


def _product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out, ends = _empty_product(rows, matrices, ends), ends.int().contiguous()
    sizes = len(ends), *out.shape, rows.shape[1], matrices.stride(0), torch.get_num_threads()
    return _call("grouped_product", out, rows, matrices, ends.data_ptr(), *sizes)


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out, ends = _empty_outer(left, right, ends), ends.int().contiguous()
    sizes = *out.shape, torch.get_num_threads()
    return _call("grouped_outer", out, left.T, right, ends.data_ptr(), *sizes)


def _empty_product(rows: Tensor, matrices: Tensor, _: Any) -> Tensor:
    return rows.new_empty(len(rows), matrices.shape[-1])


def _empty_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(len(ends), left.shape[1], right.shape[1])


_MATMUL = primitive(
    "matmul(Tensor left, Tensor right, int threads) -> Tensor",
    lambda left, right, threads: left @ right,
    _empty_product,
    codegen=Codegen.CALL,
)
_ANY_STRIDES = (torch.Tag.flexible_layout,)
_PRODUCT = primitive(
    "matmul_groups(Tensor rows, Tensor matrices, Tensor ends) -> Tensor",
    _product,
    _empty_product,
    _ANY_STRIDES,
    codegen=Codegen.CALL,
)
_OUTER = primitive(
    "matmul_outers(Tensor left, Tensor right, Tensor ends) -> Tensor",
    _outer,
    _empty_outer,
    _ANY_STRIDES,
    codegen=Codegen.CALL,
)
