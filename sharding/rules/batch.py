"""The rules of ops that treat their leading dimensions as a batch: images and linear algebra."""

from collections.abc import Callable

import torch
from torch.fx import Node
from torch.fx.node import Target

from fntrainer.sharding.rules.aten import argument
from fntrainer.sharding.rules.factors import (
    Factor,
    Rule,
    by_einsum,
    einsum,
    operands_of,
    results_of,
    shapes_of,
)

aten = torch.ops.aten


def _leading(count: Callable[[int], int]) -> Rule:
    """The first `count(ndim)` dimensions, where every tensor has them."""

    def rule(node: Node) -> list[Factor]:
        shapes = shapes_of(node)
        # A result that was not asked for is None, or an empty vector.
        made = [x is not None and x.shape != (0,) for x in results_of(node)]
        present = [True] * len(operands_of(node)) + made
        batch = shapes[0][: max(count(len(shapes[0])), 0)]
        if any(s[: len(batch)] != batch for s, there in zip(shapes, present, strict=True) if there):
            return []
        return [Factor(tuple(d if there else None for there in present)) for d in range(len(batch))]

    return rule


def _all_but_last(count: int) -> Rule:
    return _leading(lambda ndim: ndim - count)


def _convolution(node: Node) -> list[Factor]:
    space = "_" * (len(shapes_of(node)[0]) - 2)
    plain = not argument(node, 6, "transposed") and argument(node, 8, "groups") == 1
    out = "o" if plain else "_"
    bias = f",{out}" * (len(operands_of(node)) - 2)
    return einsum(node, f"b_{space},{out}_{space}{bias}->b{out}{space}")


def _convolution_backward(node: Node) -> list[Factor]:
    return [Factor((0, 0, None, 0 if shapes_of(node)[3] else None, None, None))]


def _solve(node: Node) -> list[Factor]:
    matrices, sides = shapes_of(node)[:2]
    # Where either operand broadcasts, the other's results would not follow the batch.
    aligned = len(sides) == len(matrices) or sides == matrices[:-1]
    return list(_all_but_last(2)(node)) if aligned else []


def _each_loss(node: Node) -> list[Factor]:
    """A margin loss's gradient. One that is reduced over the batch has been decomposed."""
    shapes = shapes_of(node)
    if len(shapes[1]) != 2 or len(shapes[0]) != 1:
        return []
    is_weighted = node.target is aten.multi_margin_loss_backward.default and len(shapes) > 4
    return [Factor((0, 0, 0, None, 0) if is_weighted else (0,) * len(shapes))]


def _segments(node: Node) -> list[Factor]:
    """The last operand has the segments' lengths, for each index before their axis."""
    shapes, lengths = shapes_of(node), len(operands_of(node)) - 1
    axis = len(shapes[lengths]) - 1
    return [
        Factor(tuple(None if i == lengths and dim > axis else dim for i in range(len(shapes))))
        for dim in range(len(shapes[0]))
        if dim != axis
    ]


def _pseudo_inverse(node: Node) -> str:
    return "...__" + ",..." * (len(operands_of(node)) - 1) + "->...__"


RULES: dict[Target, Rule] = {}
SHAPE_ARGUMENTS: dict[Target, int] = {}
RULES[aten.convolution.default] = _convolution
RULES[aten.convolution_backward.default] = _convolution_backward
RULES[aten.im2col.default] = _all_but_last(3)
RULES[aten.col2im.default] = _all_but_last(2)
for _space in (2, 3):
    for _suffix in ("", "_backward"):
        RULES[getattr(aten, f"grid_sampler_{_space}d{_suffix}").default] = _leading(lambda _: 1)
        for _name in (
            f"max_pool{_space}d_with_indices",
            f"avg_pool{_space}d",
            f"_adaptive_avg_pool{_space}d",
            f"adaptive_max_pool{_space}d",
        ):
            RULES[getattr(aten, _name + _suffix).default] = _all_but_last(_space)
        _op = getattr(aten, f"fractional_max_pool{_space}d{_suffix}").default
        RULES[_op] = _all_but_last(_space)
for _space in (1, 2, 3):
    RULES[getattr(aten, f"replication_pad{_space}d_backward").default] = _all_but_last(_space)
for _name in (
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
):
    RULES[getattr(aten, _name).default] = _leading(lambda _: 2)
# The forward of the other modes is traced as indexing.
for _name in (
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
    *(f"upsample_nearest{space}d" for space in (1, 2, 3)),
    *(f"_upsample_nearest_exact{space}d" for space in (1, 2, 3)),
):
    _op = getattr(aten, f"{_name}_backward").default
    RULES[_op], SHAPE_ARGUMENTS[_op] = _leading(lambda _: 2), 2

for _name in (
    "linalg_inv_ex",
    "linalg_cholesky_ex",
    "linalg_qr",
    "linalg_matrix_exp",
    "_linalg_det",
    "_linalg_slogdet",
    "_linalg_svd",
    "_linalg_eigh",
    "linalg_eig",
    "_linalg_eigvals",
    "linalg_lu",
    "linalg_lu_factor_ex",
    "lu_unpack",
    "linalg_ldl_factor_ex",
    "linalg_householder_product",
    "cholesky",
    "cholesky_inverse",
    "geqrf",
    "ormqr",
):
    if hasattr(aten, _name):  # torch 2.14 has dropped `cholesky`.
        RULES[getattr(aten, _name).default] = _all_but_last(2)
RULES[aten._linalg_solve_ex.default] = _solve
RULES[aten.linalg_solve_triangular.default] = by_einsum("...__,...__->...__")
RULES[aten.cholesky_solve.default] = by_einsum("...__,...__->...__")
RULES[aten.triangular_solve.default] = by_einsum("...__,...__->...__,...__")
RULES[aten.linalg_ldl_solve.default] = by_einsum("...__,..._,...__->...__")
RULES[aten.linalg_pinv.atol_rtol_tensor] = by_einsum(_pseudo_inverse)
RULES[aten.segment_reduce.default] = RULES[aten._segment_reduce_backward.default] = _segments
RULES[aten.multi_margin_loss_backward.default] = _each_loss
RULES[aten.multilabel_margin_loss_backward.default] = _each_loss
RULES[aten.linalg_lu_solve.default] = by_einsum("...__,..._,...__->...__")
RULES[aten._cdist_forward.default] = by_einsum("...i_,...j_->...ij")
# Its result has the batch of the broadcast operands, and sums over the rows of the second.
RULES[aten._cdist_backward.default] = by_einsum("...i_,...i_,...__,...i_->...i_")
