"""Compares replays of a graph with uncaptured runs of its body on the same inputs.

The check needs no device memory beside the graphs' pool: its temporaries go there, the state that
it must restore goes to the host, and each tensor is reduced to a short checksum.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fntrainer.ops._grouped import padded_rows
from fntrainer.runtime.capture.recorder import BoundBody, Recorder, Recording
from fntrainer.runtime.executor import Communicator, Run

# With fewer, a checksum's norm is too rough an estimate of its tensor's.
_CHECKSUM_LENGTH = 64
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**12, 2**20
_SCRATCH_BYTES_PER_ELEMENT = 32  # Up to four float64 temporaries.
_ALIGNMENT = 16
_OWN_NOISE_FACTOR, _SHARED_NOISE_FACTOR = 10, 2
# A flip is two typical steps, and a checksum's weights may make it seem nearly twice that.
_FLIP_STEPS, _FEWEST_TO_FLIP = 3.5, 32


def replay_differs(
    bound: BoundBody,
    recording: Recording,
    recorder: Recorder[Any],
    communicator: Communicator | None,
    pinned: Tensor | None,
    pool_bytes: int,
) -> Run[Tensor]:
    """Whether the replay is wrong. Either way, the static buffers end with uncaptured results.

    With transfers in flight the host must not wait for the device. So the answer stays on the
    device, and the state is then saved in `pinned`, which has `backup_bytes` for it.
    """
    state, written = bound.state, _fully_written(bound)
    is_async = pinned is not None
    if pinned is None:
        backups = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in state]
    else:
        backups = _carve(pinned, state)
    for backup, buffer in zip(backups, state, strict=True):
        backup.copy_(buffer, non_blocking=is_async)
    device = written[0].device if written else "cpu"
    zeros = functools.partial(torch.zeros, dtype=torch.float64, device=device)
    inputs = zeros(len(bound.inputs), _CHECKSUM_LENGTH)
    results = zeros(4, len(written), _CHECKSUM_LENGTH)
    differs = torch.zeros((), dtype=torch.bool, device=device)
    with recorder.in_pool():
        add_checksums(inputs, bound.inputs, pool_bytes)
    for turn, checksums in enumerate(results):
        for backup, buffer in zip(backups, state, strict=True) if turn else ():
            buffer.copy_(backup, non_blocking=is_async)
        if turn >= 2:
            yield from recording.run_reference(communicator)
        else:
            try:
                yield from recording.replay(communicator)
            except Exception:  # If the fault is not the capture's, the reference raises it again.
                differs.fill_(True)
        with recorder.in_pool():
            add_checksums(checksums, written, pool_bytes)
    if written:
        with recorder.in_pool():
            differs |= exceeds_noise(written, inputs, results, recorder.noise_limit)
    return differs


def _fully_written(bound: BoundBody) -> list[Tensor]:
    """Padding among the experts' rows holds whatever was in memory, so those cannot be compared."""
    regions = bound.body.program.regions()
    lengths = {padded_rows(node) for region in regions for node in region.graph.nodes}
    state = set(map(id, bound.state))
    return [x for x in bound.written if id(x) in state or lengths.isdisjoint(x.shape[:-1])]


def exceeds_noise(
    tensors: Sequence[Tensor], inputs: Tensor, results: Tensor, limit: float
) -> Tensor:
    """Whether two replays differ from two uncaptured runs by more than the kernels' noise.

    Args:
        tensors: What the body writes.
        inputs: The checksums of what it reads.
        results: Those of `tensors`, after each of the replays and then each of the other runs.
        limit: The largest relative noise that can pass for rounding.
    """
    norm = functools.partial(torch.linalg.vector_norm, dim=-1)
    replay, replay_again, run, run_again = results
    replay_noise, run_noise, size = norm(replay - replay_again), norm(run - run_again), norm(run)
    noise = torch.maximum(replay_noise, run_noise)
    ulp = torch.stack([x * _relative_ulp(like) for x, like in zip(size, tensors, strict=True)])
    # A tensor's own noise can be tiny by chance, as a scalar's often is, so each is also allowed
    # the noise of the noisiest. That is taken relative to the change from the nearest input, or an
    # error in a small update would hide behind the size of the parameter.
    distances = torch.cdist(run, inputs, compute_mode="donot_use_mm_for_euclid_dist")
    change = torch.cat([size[:, None], distances], dim=1).amin(1)
    bias = ((replay - run) + (replay_again - run_again)) / 2
    error = norm(_without_flips(bias, tensors, change * (noise > 0)))
    shared = torch.where(noise < limit * change, noise / change, 0).max()
    allowed = _OWN_NOISE_FACTOR * (noise + ulp) + _SHARED_NOISE_FACTOR * shared * change
    # Past the limit, noise counts only if replays have it too. A gradient that is zero but for
    # rounding does, and a random number that the capture froze does not.
    ceiling = torch.maximum(limit * size, _OWN_NOISE_FACTOR * replay_noise.minimum(run_noise))
    # If uncaptured runs repeat to the bit, so must the replays.
    passes: Tensor = error <= allowed.minimum(ceiling) * run_noise.any()
    return ~passes.all()


def _without_flips(bias: Tensor, tensors: Sequence[Tensor], change: Tensor) -> Tensor:
    """Forgives each tensor two elements that took their step the other way.

    Adam's first steps follow a gradient's sign. Noise decides that of one near zero, and by chance
    it may do so one way in both replays, and the other way in both runs.
    """
    scales = (
        _FLIP_STEPS / x.numel() ** 0.5 if x.numel() >= _FEWEST_TO_FLIP else 0 for x in tensors
    )
    flip = torch.stack([x * scale for x, scale in zip(change, scales, strict=True)])
    terms = bias.abs().sort(descending=True).values
    return torch.cat([(terms[:, :2] - flip[:, None]).clamp(min=0), terms[:, 2:]], dim=1)


def add_checksums(rows: Tensor, tensors: Sequence[Tensor], scratch_bytes: int) -> None:
    """Adds to each row a random projection of its tensor, in which any changed element shows."""
    flat = list(map(_as_reals, tensors))
    fitting = max(scratch_bytes // _SCRATCH_BYTES_PER_ELEMENT, _SMALLEST_CHUNK)
    length = min(fitting, _LARGEST_CHUNK, max([1, *map(len, flat)]))
    weights_on = functools.cache(functools.partial(_weights, length))
    for row, tensor in zip(rows, flat, strict=True):
        for index, chunk in enumerate(tensor.split(length)):
            terms = chunk.to(torch.float64, copy=True)
            # Odd but modest substitutes, which leave the other elements visible.
            terms.nan_to_num_(nan=7919.0, posinf=104729.0, neginf=-104729.0)
            terms *= weights_on(chunk.device)[: len(chunk)]
            whole = len(terms) // _CHECKSUM_LENGTH * _CHECKSUM_LENGTH
            sums = terms[:whole].view(-1, _CHECKSUM_LENGTH).sum(0)
            sums[: len(terms) - whole] += terms[whole:]
            # Chunks share their weights, so each has a factor of its own.
            row.add_(sums.to(row.device), alpha=(-1) ** index * (1 + index * 0.618 % 1))
            del terms


def backup_bytes(state: Iterable[Tensor]) -> int:
    return sum(map(_aligned_bytes, state))


def _carve(memory: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    offsets = itertools.accumulate(map(_aligned_bytes, likes), initial=0)
    pairs = zip(likes, offsets, strict=False)
    return [memory[at : at + x.nbytes].view(x.dtype).view(x.shape) for x, at in pairs]


def _aligned_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _as_reals(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)
    # A float64 cannot hold all the bits of an int64.
    return flat.view(torch.int32) if flat.dtype == torch.int64 else flat


def _weights(length: int, device: torch.device) -> Tensor:
    """Pseudo-random, of either sign, and between 1 and 2 in size."""
    weights = torch.arange(length, dtype=torch.float64, device=device).square_().cos_()
    return weights.add_(weights.sign())


def _relative_ulp(tensor: Tensor) -> float:
    """One rounding step of a typical element, as a share of the tensor's norm."""
    if not tensor.is_floating_point():
        return 0.0
    return float(torch.finfo(tensor.dtype).eps / max(tensor.numel(), 1) ** 0.5)
