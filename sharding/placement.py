"""Where the parts of a stored tensor live."""

from collections.abc import Sequence
from dataclasses import dataclass

from fntrainer.sharding.mesh import Mesh, P, coordinates


@dataclass(frozen=True)
class Placement:
    """A spec on a mesh. `owner`, an axis and an index, confines the tensor to one stage."""

    mesh: Mesh
    spec: P
    owner: tuple[str, int] | None = None

    @property
    def is_replicated(self) -> bool:
        return self.owner is None and not any(self.spec.dims)

    def holds(self, rank: int) -> bool:
        return self.owner is None or coordinates(self.mesh, rank)[self.owner[0]] == self.owner[1]

    def slices(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        """The part that `rank` holds: nested ceiling chunks, as DTensor has them."""
        where = coordinates(self.mesh, rank)
        found = []
        for size, axes in zip(shape, self.spec.dims, strict=False):
            start, end = 0, size
            for axis in axes:
                chunk = -((start - end) // self.mesh.shape[axis])
                start = min(start + chunk * where[axis], end)
                end = min(start + chunk, end)
            found.append(slice(start, end))
        return (*found, *(slice(0, size) for size in shape[len(found) :]))

    def padded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The largest part's shape. Every rank computes on that, so that one program serves all."""
        return tuple(part.stop - part.start for part in self.slices(shape, 0))

    def __str__(self) -> str:
        return repr(self.spec) + (" on {}={}".format(*self.owner) if self.owner else "")
