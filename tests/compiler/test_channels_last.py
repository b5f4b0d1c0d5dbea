"""Images are stored with their channels last between a CPU's compiled regions."""

import pytest
import torch.nn.functional as F
from helpers import assert_trees_close, floats

import fntrainer as ft
from fntrainer import P
from fntrainer.runtime import backends
from fntrainer.tools.verify.regions import run_here
from fntrainer.transforms import cudagraph, microbatch, offload, pipeline, remat, shard


def step(params, batch):
    def loss(params):
        x = batch
        for index, (first, second) in enumerate(params):
            with ft.scope(f"layers.{index}"):
                x = x + F.conv2d(F.conv2d(x, first, padding=1).tanh(), second)
        return x.square().mean(), x

    return ft.value_and_grad(loss, has_aux=True)(params)


def arguments():
    params = [(floats(5, 3, 3, 3, seed=i) / 4, floats(3, 5, 1, 1, seed=i) / 4) for i in range(3)]
    return params, floats(4, 3, 6, 7)


def test_only_compiled_steps_on_a_cpu_store_images_so():
    assert "float32[4, 6, 7, 5]" in ft.jit(step).lower(*arguments()).diff("channels_last")
    for options in ({"without": "channels_last"}, {"backend": "eager"}, {"mesh": ft.Mesh("cuda")}):
        assert "[4, 6, 7, " not in ft.jit(step, **options).lower(*arguments()).as_text()


def test_the_estimate_of_memory_stays():
    last, first = (
        ft.jit(step, without=x).lower(*arguments()).memory_analysis().peak_bytes
        for x in ((), "channels_last")
    )
    assert last == pytest.approx(first, rel=0.05)


TRANSFORMS = {
    "plain": ([], {}),
    "fsdp": ([shard({"batch": P("x")}, fsdp="x"), microbatch(2)], {"x": 2}),
    "pipeline": ([pipeline("x", 2, "zb_h1")], {"x": 2}),
    "memory": ([remat(), offload("layers.0")], {}),
    "capture": ([cudagraph()], {}),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_results_stay_under_each_transform(name):
    def op_by_op(region, reuses):
        return backends.compile_region(region, reuses, "eager")

    transforms, axes = TRANSFORMS[name]
    lowered = ft.jit(step, *transforms, mesh=ft.Mesh("cpu", **axes).simulated()).lower(*arguments())
    assert ("6, 7, 3]" in lowered.as_text()) == (name != "capture")
    found = run_here(lowered._program, ft.tree.leaves(arguments()), op_by_op)
    assert_trees_close(found, ft.tree.leaves(step(*arguments())), 1e-5)


@pytest.mark.compiled
def test_compiled_convolutions_and_pools_equal_eager_ones():
    """Sizes of 1 leave a tensor's memory format open, and fake and real kernels could differ."""

    def loss(params, x):
        with ft.scope("layers.0"):
            x = F.conv2d(F.conv2d(x, params["stem"], padding=1), params["depthwise"], groups=4)
            x = F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True)
        with ft.scope("layers.1"):
            x = F.conv2d(F.conv_transpose2d(x, params["up"], stride=2), params["single"])
            x = F.max_pool2d(F.max_pool2d(x, 2), (3, 4))
        return F.conv2d(x, params["head"]).square().sum()

    shapes = {
        "stem": (4, 1, 3, 3),
        "depthwise": (4, 1, 3, 3),
        "up": (4, 3, 2, 2),
        "single": (1, 3, 1, 1),
        "head": (2, 1, 1, 1),
    }
    args = {name: floats(*shape) / 3 for name, shape in shapes.items()}, floats(2, 1, 7, 9)
    gradient = ft.value_and_grad(loss, argnums=(0, 1))
    assert_trees_close(ft.jit(gradient)(*args), gradient(*args), 1e-5)
