"""Which of CUDA's kernels each mask selects, and that it is exact."""

import attention_case as case
import pytest
import standin
import torch
from helpers import eager_jit
from torch.nn.attention import SDPBackend, sdpa_kernel

import fntrainer as ft
from fntrainer import P
from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.primitives import BACKWARD, FORWARD
from fntrainer.transforms import cudagraph, shard

pytestmark = pytest.mark.cuda

VARLEN = {"varlen", "varlen_backward"}
SPANS = {"span_forward", "span_query_gradient", "span_key_gradients"}
KERNELS = dict.fromkeys(case.masks(8), VARLEN) | {
    **dict.fromkeys(("padding", "holes"), VARLEN | SPANS),
    **dict.fromkeys(("scattered", "single tokens", "everything"), SPANS),
    **dict.fromkeys(("scattered, both ways", "window, offset, both ways"), SPANS),
}


def assert_close(found, wanted, dtype):
    tolerance = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    for a, b in zip(ft.tree.leaves(found), ft.tree.leaves(wanted), strict=True):
        assert (a.cpu().double() - b).norm() <= tolerance * max(b.norm(), 1)


def check(length, options, kernels, dtype=torch.float16, run=lambda step: step, **sizes):
    qkv = case.operands(length, options, **{"heads": 2, "key_heads": 1} | sizes, dtype=dtype)
    step, tensors = case.step_of(ft.ops.attention, options)
    args, step = ft.tree.map(torch.Tensor.cuda, (qkv, tensors)), run(step)
    if standin.is_active():
        with standin.counting() as counts:
            found = step(*args)
        assert {name for name in counts.calls if not name.startswith("triton_")} == kernels
    else:
        found = step(*args)
    assert_close(ft.device_get(found), case.expected(qkv, options), dtype)


@pytest.mark.parametrize("name", KERNELS)
def test_each_mask(name):
    check(21, case.masks(21)[name], KERNELS[name], value_dim=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spans_over_several_blocks(dtype):
    options = case.masks(150)["everything"]
    check(150, options, SPANS, dtype, heads=2, key_heads=2 if dtype.itemsize == 4 else 1, dim=24)


def test_plain_attention_takes_cudnn_where_sdpa_would():
    check(21, {"causal": True, "window": 21}, {"cudnn", "cudnn_backward"})
    check(21, {"causal": True}, {"flash", "flash_backward"}, dim=136)
    for others in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(others):
            check(21, {"causal": True}, {"flash", "flash_backward"})


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.usual("documents, window", "padding", "everything")
def test_compiled_code_builds_the_segments_and_calls_the_kernels(name):
    check(21, case.masks(21)[name], KERNELS[name], run=ft.jit)


@pytest.mark.parametrize("name", ["documents, window", "documents, both ways"])
def test_gathered_keys_keep_variable_length_flash(name):
    split, mesh = shard({"qkv": P(None, "cp")}, context="gather"), ft.Mesh("cuda", cp=4).simulated()
    options = case.masks(17)[name] | ({"window": 7} if "window" in name else {})
    check(17, options, VARLEN, run=lambda step: eager_jit(step, split, mesh=mesh))


@pytest.mark.parametrize("max_documents", [None, 6])
def test_a_capture_follows_documents_that_change(max_documents):
    options = case.masks(20)["documents"] | {"max_documents": max_documents}
    qkv = case.operands(20, options, 1, 1, dtype=torch.float16)
    step, _ = case.step_of(ft.ops.attention, options)
    train = eager_jit(step, cudagraph(whole=True))
    for size in (4, 20, 7, 5):
        tensors = {"segment_ids": (torch.arange(20) // size).repeat(2, 1)}
        args = ft.tree.map(torch.Tensor.cuda, (qkv, tensors))
        assert_close(train(*args), case.expected(qkv, options | tensors), torch.float16)
    assert [part.captured for part in train.lower(*args).partitions()] == [True]


@pytest.mark.cuda(standin=True)
@pytest.mark.parametrize("name", ["documents, window", "padding", "everything"])
def test_long_rows_need_no_table_no_copied_heads_and_no_host_wait(name):
    options = case.masks(2**15)[name]
    with standin.dry_run():
        mask = [
            torch.empty_like(x, device="cuda") if isinstance(x, torch.Tensor) else x
            for x in Mask(**options)
        ]
        sizes = (2**15 - options.get("offset", 0), 32), (2**15, 1), (2**15, 1)
        qkv = [torch.empty(2, *size, 64, dtype=torch.bfloat16, device="cuda") for size in sizes]
        with standin.counting() as counts:
            out, lse = FORWARD(*qkv, 0.1, *mask)
            BACKWARD(out, *qkv, out, lse, 0.1, *mask)
    assert counts.largest_allocation <= qkv[0].nbytes and counts.host_waits == 0
