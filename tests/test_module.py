"""Unedited modules train through from_module with the gradients of their own `backward()`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import assert_trees_close, eager_jit, randn
from torch import nn

import fntrainer as ft

pytestmark = pytest.mark.filterwarnings("ignore:Attention dropout")


def by_backward(module, loss_of, key):
    """The loss, gradients and new buffers, as PyTorch alone computes them from the same draws."""
    with ft.random.seeded(key):
        loss = loss_of(module)
    loss.backward()
    named = module.named_parameters()
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in named}
    return loss.detach(), grads, dict(module.named_buffers())


@pytest.mark.parametrize("name", zoo.NAMES)
@pytest.mark.usual("llama", "bert", "vit", "resnet")
def test_transformers_models(name):
    step, args = zoo.build(name)
    module, batch = zoo.module_and_batch(name)
    expected = by_backward(module, lambda module: module(**batch).loss, args[-1])
    assert_trees_close(step(*args), expected)
    assert_trees_close(eager_jit(step)(*args), expected, zoo.TOLERANCE[name])


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Counter(nn.Module):
    """Replaces one buffer, and updates another in place."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.calls = self.calls + 1
        with torch.no_grad():
            self.mean.lerp_(x.mean((0, 1)), 0.1)
        return x * self.weight * self.calls - self.mean


def overwrite(linear, x):
    y = linear(x)
    y[:, 0] = 0
    y[..., :4] += x[..., 4:]
    return F.relu(y, inplace=True)


def padding():
    return torch.arange(4) >= torch.tensor([4, 2, 3])[:, None]


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


def images(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 4, 3, padding=1), *layers)


MODULES = {
    "lstm": lambda: Calling(nn.LSTM(8, 4, 2, dropout=0.2), lambda m, x: m(x[:2])),
    "gru": lambda: Calling(nn.GRU(8, 4, bidirectional=True), lambda m, x: m(x[:2])),
    "attention": lambda: Calling(
        nn.MultiheadAttention(8, 2, 0.1, batch_first=True),
        lambda m, x: m(x, x, x, key_padding_mask=padding()),
    ),
    "encoder": lambda: Calling(encoder(), lambda m, x: m(x, src_key_padding_mask=padding())),
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True, track_running_stats=True), nn.PReLU(4)
    ),
    "batch norm": lambda: nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval()
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)),
    "spectral norm hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 3)),
    "convolutions": lambda: images(
        nn.Conv2d(4, 4, 2, groups=2, dilation=2, padding=1, padding_mode="reflect"),
        nn.Dropout2d(),
        nn.ConvTranspose2d(4, 2, 3, stride=2),
    ),
    "pools": lambda: images(
        nn.MaxPool2d(2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d((2, 3))
    ),
    "resampling": lambda: images(
        nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Upsample((7, 5)), nn.PixelShuffle(2)
    ),
    "writes": lambda: Calling(nn.Linear(8, 8), overwrite),
    "custom backward": lambda: Calling(nn.Linear(8, 8), lambda m, x: Reversed.apply(m(x), 3)),
    "shared": lambda: nn.Sequential(layer := nn.Linear(8, 8), nn.Tanh(), layer),
    "unused": lambda: Calling(nn.Linear(8, 8), lambda m, x: x @ m.weight),
    "counter": Counter,
}


def loss_of(output):
    return sum(y.sin().mean() for y in ft.tree.leaves(output))


def snapshot(module):
    """Each attribute of each submodule, by identity, and the tensors' values."""
    attributes = [
        {name: list(x) if isinstance(x, dict) else id(x) for name, x in vars(m).items()}
        for m in module.modules()
    ]
    identities = [id(x) for x in (*module.parameters(), *module.buffers())]
    return attributes, identities, {k: v.tolist() for k, v in module.state_dict().items()}


@pytest.mark.parametrize("name", MODULES)
def test_torch_modules(name):
    torch.manual_seed(0)
    module, x, key = MODULES[name]().double(), randn(3, 4, 8), ft.random.key(1)
    model, before = ft.from_module(module), snapshot(module)

    def loss(params, buffers, x):
        output, buffers = model.apply_mutable(params, buffers, x)
        return loss_of(output), buffers

    def step(params, buffers, x, key):
        with ft.random.seeded(key):
            (value, buffers), grads = ft.value_and_grad(loss, has_aux=True)(params, buffers, x)
        return value, grads, buffers

    args = model.params, model.buffers, x, key
    traced, plain = eager_jit(step)(*args), step(*args)
    assert snapshot(module) == before
    assert all(x.grad is None for x in module.parameters())
    expected = by_backward(module, lambda module: loss_of(module(x)), key)
    assert_trees_close(plain, expected)
    assert_trees_close(traced, expected, 1e-11)


def test_buffers_that_are_left_out_may_still_be_written():
    model, x = ft.from_module(nn.BatchNorm1d(3).double()), randn(4, 3)
    assert_trees_close(eager_jit(model.apply)(model.params, x), model.apply(model.params, x))


def test_several_losses_in_one_step():
    torch.manual_seed(0)
    maker, critic = nn.Linear(3, 3).double(), nn.Sequential(nn.Linear(3, 1), nn.Tanh()).double()
    g, d, x = ft.from_module(maker), ft.from_module(critic), randn(5, 3)

    def step(made, judged, x):
        def score(made, judged):
            return d.apply(judged, g.apply(made, x)).mean()

        critic_grads = ft.grad(score, argnums=1)(made, judged)
        judged = ft.tree.map(torch.sub, judged, critic_grads)
        return ft.grad(score)(made, judged), judged

    found = eager_jit(step)(g.params, d.params, x)
    critic(maker(x).detach()).mean().backward()
    torch.optim.SGD(critic.parameters(), lr=1).step()
    critic(maker(x)).mean().backward()
    expected = {name: p.grad for name, p in maker.named_parameters()}, dict(critic.state_dict())
    assert_trees_close(found, expected)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.seen, self.last = {}, [], None

    def forward(self, x):
        self.tables.setdefault(len(x), torch.arange(len(x)))
        self.seen.append(x)
        self.last = x
        self.register_buffer("late", x + 1)
        return x + self.tables[len(x)]


def test_what_forward_stores_is_undone():
    module = Caching()
    model, before = ft.from_module(module), snapshot(module)
    for _ in range(2):
        found = eager_jit(lambda x: model.apply({}, x))(randn(3))
        assert_trees_close(found, randn(3) + torch.arange(3))
    assert snapshot(module) == before and not module.seen


def test_training_overrides_the_mode_without_setting_it():
    module, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).double(), randn(4, 3)
    model = ft.from_module(module, training=False)
    found = eager_jit(model.apply)(model.params, x)
    assert module[1].training
    assert_trees_close(found, module.eval()(x).detach())


def test_donating_the_parameters_leaves_the_module_alone():
    module = nn.Linear(3, 3)
    before = snapshot(module)
    eager_jit(lambda p: ft.tree.map(torch.neg, p), donate_argnums=0)(ft.from_module(module).params)
    assert snapshot(module) == before


def test_frozen_parameters_may_be_left_out():
    module, x = nn.Linear(3, 2).double(), randn(4, 3)
    module.weight.requires_grad_(False)
    model = ft.from_module(module)
    assert model.trainable == ("bias",)
    step = eager_jit(ft.grad(lambda params: model.apply(params, x).square().sum()))
    module(x).square().sum().backward()
    assert_trees_close(step({"bias": model.params["bias"]}), {"bias": module.bias.grad})


def test_state_dict_names_a_tied_weight_twice():
    module = nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 8, bias=False))
    module[2].weight = module[0].weight
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    model, loaded = ft.from_module(module), copy.deepcopy(module)
    assert list(model.params) == ["0.weight", "1.weight", "1.bias"]
    params, buffers = ft.tree.map(lambda x: x + 1, (model.params, model.buffers))
    loaded.load_state_dict(model.state_dict(params, buffers))
    assert_trees_close(loaded[2].weight.detach(), params["0.weight"], 0)
    assert loaded[1].num_batches_tracked == 1
    assert model.state_dict(params)["1.num_batches_tracked"] == 0


def test_a_module_on_the_meta_device_lowers():
    with torch.device("meta"):
        model = ft.from_module(nn.Sequential(nn.Linear(2**16, 2**16), nn.BatchNorm1d(2**16)))
        x = torch.empty(4, 2**16)
    step = eager_jit(ft.grad(lambda p, b, x: model.apply_mutable(p, b, x)[0].sum()))
    assert step.lower(model.params, model.buffers, x).memory_analysis().output_bytes > 2**34


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.apply({"wieght": randn(2, 3)}, randn(3)), "Did you mean 'weight'"),
        (lambda m: m.apply({"bias": randn(3)}, randn(3)), r"bias is \[3\], not \[2\]"),
        (lambda m: m.apply(randn(3)), r"apply\(params"),
        (lambda m: ft.from_module(nn.LazyLinear(2)), "Call the module once"),
        (lambda m: ft.from_module(torch.sin), "takes an nn.Module"),
    ],
)
def test_bad_uses(call, message):
    with pytest.raises(ft.Error, match=message):
        call(ft.from_module(nn.Linear(3, 2)))
