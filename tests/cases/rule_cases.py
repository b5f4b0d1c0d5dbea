"""Calls that between them use every op that has a sharding rule.

Each takes `x`, a float64 tensor of four dimensions whose lengths are random and at least 4.
"""

import torch
import torch.nn.functional as F

import fntrainer as ft

aten = torch.ops.aten


def picks(x, count):
    """Valid indices below `count`, in the shape of `x`."""
    return (x.detach().abs() * 997).long() % count


def line(x, dim):
    return x.movedim(dim, 0)[:, 0, 0, 0]


def square(x):
    """A batch of positive definite matrices."""
    return x @ x.mT + torch.eye(x.shape[2], dtype=x.dtype)


def volume(x):
    return torch.stack([x, x.sin()], dim=2)


def rare(x):
    """Mostly zeros, so that `any` gives both answers."""
    return x.detach() * (x > 1.7)


def attention(x, **options):
    keys = x[:, :, :2]
    queries = torch.cat([x[:, :, :4], x[:, :, -4:].sin()], dim=2)
    return ft.ops.attention(queries, keys.cos(), keys.sin(), **options)


def masked_attention(x, mask):
    q = x.transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.cos(), q.sin(), mask)


def experts(x):
    """The first three dimensions of `x` are the experts, their hidden units and the width."""
    gate, tokens = x[..., 0], x[..., 1].flatten(0, 1)
    chosen = picks(tokens[:, :2], len(x) + 1) - 1
    return ft.ops.experts(tokens, chosen, tokens[:, 2:4], gate, gate.cos(), gate.sin().mT)


def ctc(x):
    """Time, batch and classes are the first three dimensions of `x`."""
    lengths = picks(x[0, :, 0, 0], 2) + 1
    targets = picks(x[0, :, :2, 1], 3) + 1
    return F.ctc_loss(x[..., 0].log_softmax(2), targets, lengths + 2, lengths, reduction="none")


def resized(x, mode, **options):
    return F.interpolate(x, scale_factor=1.5, mode=mode, **options)


def fractional(pool, x):
    samples = x.detach().flatten(2)[..., : x.ndim - 2].sigmoid()
    return pool(x, 2, output_size=2, _random_samples=samples)


def halves(x):
    """The lengths of two segments of dimension 1."""
    first = picks(line(x, 0), 3) + 1
    return torch.stack([first, x.shape[1] - first], dim=1)


def margins(x):
    scores = x[..., 0, 0]
    single = F.multi_margin_loss(scores, picks(line(x, 0), 4), weight=line(x, 1).detach())
    return single + F.multilabel_margin_loss(scores, picks(scores, 4) - 1, reduction="none")


def solvers(x):
    a, lower = square(x), torch.linalg.cholesky(square(x))
    ldl, pivots = torch.linalg.ldl_factor(a)
    solved = torch.linalg.ldl_solve(ldl, pivots, x) + torch.cholesky_solve(x, lower)
    factor = torch.cholesky(a) if hasattr(torch.ops.aten, "cholesky") else lower
    return solved, *torch.triangular_solve(x, a[0]), torch.cholesky_inverse(factor)


def reflectors(x):
    packed, scales = torch.geqrf(square(x))
    return torch.linalg.householder_product(packed, scales), torch.ormqr(packed, scales, x)


def by_rows(x):
    return torch.arange(len(x)), picks(line(x, 0), x.shape[1])


DIFFERENTIABLE = {
    "experts": experts,
    "pointwise": lambda x: torch.where(x > 0, x * x[0], x[:, :1].exp()) / 3 + x.sum(),
    "shrink": lambda x: F.softshrink(x) + F.hardshrink(x) + F.hardsigmoid(x),
    "complex": lambda x: torch.view_as_real(torch.polar(x, x.sin()) * torch.complex(x, x[0])),
    "views": lambda x: x.permute(2, 0, 3, 1).flatten(1, 2)[None].expand(6, -1, -1, -1),
    "repeat": lambda x: x.repeat(2, 1, 2, 1, 1),
    "cat": lambda x: torch.cat([x, x.sin(), x.cos()]),
    "cat_unequal": lambda x: torch.cat([x, x[:, 1:].sin()], dim=1),
    "halves": lambda x: torch.cat([x, x.sin()], dim=2).tanh()[:, :, x.shape[2] :],
    "slices": lambda x: x[1:, :, ::2],
    "pad": lambda x: F.pad(x, (1, -1, 0, 0, x.shape[1], 0), value=2.0),
    "flip": lambda x: x.flip(0, -1),
    "diagonal": lambda x: x.diagonal(1, -1, 1),
    "unfold": lambda x: x.unfold(-2, 3, 2),
    "reductions": lambda x: x.sum((0, 2)) + x.amax((0, -2)) * x.amin(2, keepdim=True).amin(0)[:, 0],
    "scans": lambda x: x.cumsum(0) + x.cumprod(1) + x.logcumsumexp(-1),
    "running_extremes": lambda x: x.cummax(1)[0] + x.cummin(-1)[0],
    "extremes": lambda x: x.max(1)[0] * x.min(1, keepdim=True)[0][:, 0] + x.prod(1),
    "medians": lambda x: x.median(2)[0] + x.nanmedian(2)[0] + x.kthvalue(2, 2)[0],
    "sorts": lambda x: x.sort(1)[0] + x.sort(stable=True)[0] + x.topk(1, dim=0)[0],
    "norm": lambda x: torch.linalg.vector_norm(x, -1, dim=(1, 3)),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1), dim=1),
    "mm": lambda x: x @ x[0, 0].T,
    "bmm": lambda x: x @ x.sin().mT,
    "addmv": lambda x: torch.addmv(line(x, 2), x[0, 0], line(x, 3)),
    "bilinear": lambda x: F.bilinear(x[:, 0, :, 0], x[:, 0, 0], x[0]),
    "cdist": lambda x: torch.cdist(x, x[0].sin(), p=1),
    "inverse": lambda x: torch.linalg.inv(square(x)) + torch.linalg.cholesky(square(x)),
    "determinant": lambda x: torch.linalg.det(square(x) / 9) + torch.linalg.slogdet(square(x))[1],
    "solve": lambda x: torch.linalg.solve(square(x), x),
    "solve_vectors": lambda x: torch.linalg.solve(square(x), x[..., 0]),
    "solve_broadcast": lambda x: torch.linalg.solve(square(x)[0], x),
    "margins": margins,
    "segments": lambda x: torch.segment_reduce(x, "max", lengths=halves(x), axis=1),
    "fractional2d": lambda x: fractional(F.fractional_max_pool2d, x),
    "fractional3d": lambda x: fractional(F.fractional_max_pool3d, torch.stack([x, x.sin()] * 2, 2)),
    "embedding": lambda x: F.embedding(picks(x[:, :, 0, 0], x.shape[2]), x[0, 0], padding_idx=1),
    "embedding_by_frequency": lambda x: F.embedding(
        picks(x[:, :, 0, 0], x.shape[2]), x[0, 0], scale_grad_by_freq=True
    ),
    "gather": lambda x: x.gather(1, picks(x[:, :, 1:], x.shape[1])),
    "index_select": lambda x: x.index_select(2, picks(line(x, 0), x.shape[2])),
    "index_add": lambda x: x.sin().index_add(1, picks(line(x, 1), 3), x, alpha=2),
    "index_reduce": lambda x: x.sin().index_reduce(1, picks(line(x, 1), 3), x, "amax"),
    "scatter": lambda x: x.sin().scatter(1, x.argsort(1), x) + x.scatter(2, picks(x, 2), 1.0),
    "scatter_reduce": lambda x: x.sin().scatter_reduce(-1, picks(x, 3), x, "mean"),
    "index_adjacent": lambda x: x[:, picks(x[:, :, 0, 0], 4), picks(line(x, 1), 4) - 4],
    "index_apart": lambda x: x[:, picks(x[:, :1, 0, 0], 4), :, picks(line(x, 2), 4)],
    "index_rows": lambda x: x[by_rows(x)],
    "put_rows": lambda x: x.index_put(by_rows(x), x[0, 0].sin()),
    "convolution": lambda x: F.conv2d(x, x[:, :, :2, :2].sin(), line(x, 0), stride=2, padding=1),
    "depthwise": lambda x: F.conv1d(x[..., 0], x[0, :, :1, :3], groups=x.shape[1]),
    "transposed": lambda x: F.conv_transpose2d(x, x.transpose(0, 1)[:, :, :2, :2].sin()),
    "fold": lambda x: F.fold(F.unfold(x, 2).sin(), x.shape[2:], 2),
    "pool2d": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
    "pool3d": lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2),
    "adaptive2d": lambda x: F.adaptive_max_pool2d(x, 3) + F.adaptive_avg_pool2d(x, 3),
    "adaptive3d": lambda x: F.adaptive_max_pool3d(x, 3) + F.adaptive_avg_pool3d(x, 3),
    "replicate1d": lambda x: F.pad(x[..., 0], (1, 2), "replicate"),
    "replicate2d": lambda x: F.pad(x, (1, 2, 0, 1), "replicate"),
    "replicate3d": lambda x: F.pad(volume(x), (1,) * 6, "replicate"),
    "grid2d": lambda x: F.grid_sample(x, x[..., :2].sin(), align_corners=True),
    "grid3d": lambda x: F.grid_sample(volume(x), volume(x)[..., :3].sin(), align_corners=True),
    "resize1d": lambda x: sum(resized(x[0], m) for m in ("nearest", "nearest-exact", "linear")),
    "resize2d": lambda x: sum(
        resized(x, mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ),
    "resize3d": lambda x: sum(
        resized(volume(x), mode) for mode in ("nearest", "nearest-exact", "trilinear")
    ),
    "antialias": lambda x: sum(resized(x, m, antialias=True) for m in ("bilinear", "bicubic")),
    "attention": attention,
    "ctc": ctc,
    "causal_attention": lambda x: attention(x, causal=True),
    "packed_attention": lambda x: attention(x, causal=True, segment_ids=picks(x[:, :, 0, 0], 2)),
    "one_key_head": lambda x: ft.ops.attention(x, x[:, :, :1], x[:, :, 1:2], causal=True),
    "biased_attention": lambda x: masked_attention(x, (x[0, :, :, 0] @ x[0, :, :, 1].T).detach()),
}

FORWARD_ONLY = {
    "any": lambda x: (rare(x).any(1), rare(x).bool().any((0, 2)), (x > 9).double().any()),
    "any_of_bytes": lambda x: (rare(x).byte().any(0), rare(x).long().any(()), rare(x).int().any(3)),
    "integers": lambda x: (picks(x, 9) // (picks(x[0], 3) + 1), aten.floor_divide.Scalar(x, 2)),
    "bitcast": lambda x: (x.view(torch.int64), x.view(torch.int16)),
    "arg_extremes": lambda x: (x.argmax(1), x.argmin(), x.argmin(-1, True), picks(x, 3).mode(0)[0]),
    "unchecked_index": lambda x: aten._unsafe_index(x, [None, picks(line(x, 0), 4)]),
    "buckets": lambda x: torch.bucketize(x, line(x, 0).sort()[0]),
    "search": lambda x: torch.searchsorted(x.sort()[0], x.sin()),
    "search_one": lambda x: torch.searchsorted(line(x, 0), x, sorter=line(x, 0).argsort()),
    "scatter_counts": lambda x: x.scatter(1, picks(x, 2), 1.0, reduce="add"),
    "mark": lambda x: (x > 1).index_put((picks(line(x, 0), 3),), x < -1, accumulate=True),
    "gather_flags": lambda x: (x > 0).gather(0, picks(x, 4)),
    "factors": lambda x: (*torch.linalg.qr(x), *torch.linalg.eigh(square(x))),
    "svd": lambda x: (*torch.linalg.svd(x), torch.linalg.svdvals(x)),
    "lu": lambda x: (
        *torch.linalg.lu(x),
        *torch.lu_unpack(*torch.linalg.lu_factor(x), True, False),
    ),
    "eigen": lambda x: (torch.linalg.eig(square(x))[0], aten._linalg_eigvals(square(x))),
    "pseudo_inverse": lambda x: torch.linalg.pinv(x, rtol=x[..., 0, 0].abs() / 9),
    "solvers": solvers,
    "reflectors": reflectors,
    "exponential": lambda x: torch.linalg.matrix_exp(square(x) / 9),
    "draws": lambda x: x + ft.random.normal(ft.random.key(0), x.shape, x.dtype),
}


def with_gradient(fn):
    def loss(x):
        result = fn(x)
        return result.sin().sum(), result

    return ft.value_and_grad(loss, has_aux=True)


CASES = {name: with_gradient(fn) for name, fn in DIFFERENTIABLE.items()} | FORWARD_ONLY
