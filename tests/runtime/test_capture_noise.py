"""The capture check's verdict, when kernels are as noisy as flash attention's backward."""

import pytest
import torch

from fntrainer.runtime.capture.check import add_checksums, exceeds_noise
from fntrainer.runtime.capture.cuda import CudaRecorder

NOISE, RATE = 1e-3, 1e-3


def checksums(tensors):
    rows = torch.zeros(len(tensors), 64, dtype=torch.float64)
    add_checksums(rows, tensors, scratch_bytes=2**20)
    return rows


def is_rejected(inputs, replay, run):
    results = [replay(), replay(), run(), run()]
    sums = torch.stack(list(map(checksums, results)))
    return bool(exceeds_noise(results[0], checksums(inputs), sums, CudaRecorder.noise_limit))


def noisy(x):
    return x * (1 + NOISE * torch.randn(x.shape))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    ("count", "size"),
    [
        *[(32, 1024), (64, 4096), (32, 1), (8, 3)],
        *(pytest.param(32, size, marks=pytest.mark.long) for size in (256, 2048)),
    ],
)
def test_no_correct_capture_of_a_hundred_is_rejected(count, size):
    def trial():
        leaves = torch.randn(count, size)
        return is_rejected([], *[lambda: list(noisy(leaves))] * 2)

    assert sum(trial() for _ in range(100)) == 0


def test_nor_is_one_whose_leaves_have_odd_noise():
    def trial():
        grads = torch.randn(4, 512)

        def run():
            found = noisy(grads)
            norm = found.norm()
            clipped = grads[0] / norm  # All its elements share one noisy number.
            few_flips = (grads[1, :16] * (1 + 1e-4 * torch.randn(16))).bfloat16().float()
            zero_but_for_rounding = 1e-9 * torch.randn(64)
            return [*found, norm, clipped, few_flips, zero_but_for_rounding]

        return is_rejected([], run, run)

    assert sum(trial() for _ in range(100)) == 0


def sgd_step(params, batch, rate=RATE, skipped=None):
    grads = noisy(params.sin() + batch)
    new = [p if i == skipped else p - rate * grads[i] for i, p in enumerate(params)]
    return [*new, *grads]


@pytest.mark.parametrize("size", [16, 2048, pytest.param(1024, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "fault",
    [
        lambda params, batch: sgd_step(params, batch + 0.1 * torch.ones_like(batch)),
        lambda params, batch: sgd_step(params, batch, rate=0.9 * RATE),
        lambda params, batch: sgd_step(params, batch, skipped=5),
    ],
    ids=["stale input", "frozen number", "skipped op"],
)
def test_faults_show_through_the_noise(fault, size):
    def trial():
        params, batch = torch.randn(8, size), torch.randn(size)
        inputs, right = [*params, batch], lambda: sgd_step(params, batch)
        assert not is_rejected(inputs, right, right)
        return is_rejected(inputs, lambda: fault(params, batch), right)

    assert all(trial() for _ in range(20))


def test_a_step_whose_sign_the_noise_decides_is_no_fault():
    def trial():
        params, grads = torch.randn(2, 512)
        grads[7] = 0

        def adams_first_step():
            found = grads + 1e-6 * torch.randn(512)
            return [params - RATE * found / (found.abs() + 1e-8)]

        return is_rejected([params], adams_first_step, adams_first_step)

    assert sum(trial() for _ in range(100)) == 0


def test_a_frozen_index_is_not_taken_for_such_a_step():
    history = torch.randn(512)

    def written(index):
        return [history.index_add(0, torch.tensor([index]), noisy(torch.ones(1)))]

    assert is_rejected([history], lambda: written(3), lambda: written(4))


def test_a_frozen_random_draw_is_not_taken_for_noise():
    grads, frozen = torch.randn(512), torch.randn(64)
    assert is_rejected([], lambda: [noisy(grads), frozen], lambda: [noisy(grads), torch.randn(64)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_without_noise_one_changed_bit_shows(dtype):
    x = (torch.randn(2**16 + 70) * 100).to(dtype)
    assert not is_rejected([], lambda: [x], lambda: [x])
    for index in (0, len(x) - 1):
        changed = x.clone()
        changed[index:].view(torch.uint8)[0] ^= 1
        assert is_rejected([], lambda: [changed], lambda: [x])  # noqa: B023
