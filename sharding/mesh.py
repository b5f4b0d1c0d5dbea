"""Meshes and specs."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from fntrainer.display import Cell, Displayed, Table, Toned, View, counted
from fntrainer.errors import Error, suggest

Axes = str | Sequence[str]

_SHOWN = 16  # Rows, and columns, in a mesh's table of ranks.


def as_axes(axes: Axes | None) -> tuple[str, ...]:
    found = (axes,) if isinstance(axes, str) else () if axes is None else axes
    if not isinstance(found, tuple | list) or not all(isinstance(axis, str) for axis in found):
        raise Error(f"Expected a mesh axis's name or a tuple of names, not {axes!r}.")
    return tuple(found)


class P:
    """For each leading dimension of a tensor, the mesh axes that split it.

    `P("dp", None, "tp")` splits dimensions 0 and 2. `P(("dp", "ep"))` splits dimension 0 over
    both axes, the first outermost. `P()` keeps the whole tensor on every rank.
    """

    def __init__(self, *dims: Axes | None) -> None:
        self.dims = tuple(map(as_axes, dims))
        used = [axis for axes in self.dims for axis in axes]
        for axis in used:
            if used.count(axis) > 1:
                raise Error(
                    f"{self!r} repeats the axis {axis!r}.", "An axis can split a tensor once."
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and self._trimmed() == other._trimmed()

    def __hash__(self) -> int:
        return hash(self._trimmed())

    def __repr__(self) -> str:
        shown = (axes[0] if len(axes) == 1 else axes or None for axes in self.dims)
        return f"P({', '.join(map(repr, shown))})"

    def _trimmed(self) -> tuple[tuple[str, ...], ...]:
        dims = self.dims
        while dims and not dims[-1]:
            dims = dims[:-1]
        return dims


class Mesh(Displayed):
    """Ranks on named axes, such as `Mesh(dp=4, tp=2)`. The last axis varies fastest.

    A mesh is only a description. Running on one needs `torchrun`, `ft.launch` or `.simulated()`.
    `device` is "cpu" or "cuda"; by default CUDA is used where it is available.
    """

    def __init__(self, device: str | torch.device | None = None, **axis_sizes: int) -> None:
        for axis, size in axis_sizes.items():
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise Error(f"The mesh axis {axis!r} needs a size of 1 or more, not {size!r}.")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if str(device) not in ("cpu", "cuda"):
            raise Error(
                f"A mesh's device is 'cpu' or 'cuda', not {device!r}.",
                "Give axes by keyword, as in Mesh(dp=2, tp=2). Each rank picks its own GPU.",
            )
        self.device = str(device)
        self._sizes = dict(axis_sizes)
        self._simulated = False

    @property
    def shape(self) -> Mapping[str, int]:
        """Each axis's size."""
        return MappingProxyType(self._sizes)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self._sizes.values())

    def simulated(self) -> "Mesh":
        """The same mesh, with every rank's program run in this process."""
        mesh = Mesh(self.device, **self._sizes)
        mesh._simulated = True
        return mesh

    def index(self, axes: Axes) -> int:
        """This process's position along `axes`, the first outermost."""
        axes = check_axes(self, axes, "Mesh.index")
        if self.size == 1:
            return 0
        if self._simulated:
            raise Error(
                "A simulated mesh runs every rank in this process, so it has no one index.",
                "Pass whole tensors, and let shard() split them.",
            )
        rank = current_rank()
        if rank is None:
            raise Error(
                "This process is not a rank of any mesh.", "Start it with torchrun or ft.launch."
            )
        return position(self, rank, axes)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        axes = [f"{axis}={size}" for axis, size in self._sizes.items()]
        return f"Mesh({', '.join([repr(self.device), *axes])}){'.simulated()' * self._simulated}"

    __str__ = __repr__

    def _view(self) -> View:
        """The ranks, with the last axis across."""
        title = f"{self!r}: {counted(self.size, 'rank')}"
        if not self._sizes:
            return View(title)
        *outer, (last, width) = self._sizes.items()
        columns = range(min(width, _SHOWN))
        places = itertools.islice(itertools.product(*(range(size) for _, size in outer)), _SHOWN)
        rows: list[list[Cell]] = [
            [
                *(Toned(f"{axis}={i}", "dim") for (axis, _), i in zip(outer, place, strict=True)),
                *(str(row * width + column) for column in columns),
            ]
            for row, place in enumerate(places)
        ]
        table = Table([""] * len(outer) + [f"{last}={column}" for column in columns], rows)
        hidden = self.size - len(rows) * len(columns)
        return View(title, [table, f"And {counted(hidden, 'more rank')}." if hidden else ""])

    def _identity(self) -> Any:
        return self.device, tuple(self._sizes.items()), self._simulated


def current_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ["RANK"]) if "RANK" in os.environ else None


def is_simulated(mesh: Mesh) -> bool:
    return mesh._simulated


def check_axes(mesh: Mesh | None, axes: Axes, user: str) -> tuple[str, ...]:
    """`axes` as a tuple; an error unless the mesh has each, and each comes once."""
    found = as_axes(axes)
    for axis in found:
        if mesh is None:
            raise Error(
                f"{user} uses the axis {axis!r}, but there is no mesh.",
                f"Pass mesh=ft.Mesh({axis}=...) to ft.jit.",
            )
        if axis not in mesh.shape:
            raise Error(
                f"{user} uses the axis {axis!r}, which {mesh!r} does not have.",
                suggest(axis, mesh.shape),
            )
        if found.count(axis) > 1:
            raise Error(f"{user} repeats the axis {axis!r}.", "An axis can split a tensor once.")
    return found


def coordinates(mesh: Mesh, rank: int) -> dict[str, int]:
    found = {}
    for axis, size in reversed(mesh._sizes.items()):
        rank, found[axis] = divmod(rank, size)
    return found


def rank_at(mesh: Mesh, where: Mapping[str, int]) -> int:
    rank = 0
    for axis, size in mesh.shape.items():
        rank = rank * size + where[axis]
    return rank


def position(mesh: Mesh, rank: int, axes: Iterable[str]) -> int:
    where, index = coordinates(mesh, rank), 0
    for axis in axes:
        index = index * mesh.shape[axis] + where[axis]
    return index


def peers(mesh: Mesh, rank: int, axes: Sequence[str]) -> tuple[int, ...]:
    """The ranks that differ from `rank` only along `axes`, the first axis outermost."""
    where = coordinates(mesh, rank)
    places = itertools.product(*(range(mesh.shape[axis]) for axis in axes))
    return tuple(rank_at(mesh, where | dict(zip(axes, p, strict=True))) for p in places)
