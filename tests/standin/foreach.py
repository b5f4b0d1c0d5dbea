"""CUDA copies a list of dense tensors in one launch, if all have one dtype."""

from standin.stream import launch


def copy_(targets, sources, non_blocking=False):
    kinds = {(x.dtype, x.device, x.is_contiguous()) for x in (*targets, *sources)}
    if kinds != {(targets[0].dtype, targets[0].device, True)}:
        raise RuntimeError("the stand-in has only the fast path of _foreach_copy_")
    launch("foreach_copy", _copy, targets, sources)


def _copy(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


KERNELS = {"_foreach_copy_": copy_}
