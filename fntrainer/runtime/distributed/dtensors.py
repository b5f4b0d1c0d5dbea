"""DTensor, as the container of a real rank's parts. No op runs through it."""

import functools
import graphlib
import itertools
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from fntrainer import _torch
from fntrainer.errors import Error
from fntrainer.runtime.distributed.channels import rank_lists
from fntrainer.runtime.distributed.world import World
from fntrainer.sharding.mesh import Mesh, P
from fntrainer.sharding.placement import Placement

if TYPE_CHECKING:  # Slow to import, and only real ranks need it.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Placement as AxisPlacement

_Layout = tuple["DeviceMesh", tuple["AxisPlacement", ...]]
_Owner = tuple[str, int] | None

_known_meshes: dict["DeviceMesh", tuple[Mesh, _Owner]] = {}
_known_placements: dict[_Layout, Placement] = {}


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(dtensor: Tensor) -> Tensor:
    assert is_dtensor(dtensor)
    return _torch.local_tensor(dtensor)


def wrap(part: Tensor | None, like: Tensor, placement: Placement, world: World) -> Tensor:
    from torch.distributed.tensor import DTensor

    if part is None:
        part = torch.empty(0, dtype=like.dtype, device=world.device)
    device_mesh, shards = container(placement, world)
    stride = torch.empty(like.shape, device="meta").stride()
    # from_local would move offloaded state back to the device.
    local = part if part.device.type == placement.mesh.device else part.to("meta")
    wrapped: Tensor = DTensor.from_local(
        local, device_mesh, shards, shape=like.shape, stride=stride
    )
    return wrapped if local is part else _torch.with_local_tensor(wrapped, part)


@functools.cache
def container(placement: Placement, world: World) -> _Layout:
    """The DeviceMesh and DTensor placements. All ranks must ask in the same order."""
    from torch.distributed.tensor import Replicate, Shard

    # DTensor nests the axes of one dimension in its mesh's order, so that order is ours to pick.
    order = list(placement.mesh.shape)
    pairs = [pair for stack in placement.spec.dims for pair in itertools.pairwise(stack)]
    if any(order.index(outer) > order.index(inner) for outer, inner in pairs):
        before = {axis: [outer for outer, inner in pairs if inner == axis] for axis in order}
        order = list(graphlib.TopologicalSorter(before).static_order())
    dims = {axis: dim for dim, stack in enumerate(placement.spec.dims) for axis in stack}
    shards = tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in order)
    layout = _device_mesh(placement.mesh, tuple(order), placement.owner, world), shards
    # Without trailing whole dimensions, the spec suits every tensor that has this layout.
    spec = P(*placement.spec.dims[: max(dims.values(), default=-1) + 1])
    _known_placements[layout] = Placement(placement.mesh, spec, placement.owner)
    return layout


@functools.cache
def _device_mesh(mesh: Mesh, order: tuple[str, ...], owner: _Owner, world: World) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    ranks = torch.arange(mesh.size, device="cpu").reshape(tuple(mesh.shape.values()))
    ranks = ranks.permute([list(mesh.shape).index(axis) for axis in order])
    if owner:
        ranks = ranks.narrow(order.index(owner[0]), owner[1], 1)
    spans = (() if owner and axis == owner[0] else (axis,) for axis in order)
    groups: Any = [world.group(rank_lists(mesh, (axes, ()))) for axes in spans]
    found = DeviceMesh.from_group(groups, mesh.device, ranks.contiguous(), mesh_dim_names=order)
    _known_meshes[found] = mesh, owner
    return found


def placement_of_dtensor(tensor: "DTensor") -> Placement:
    return _known_placements.get((tensor.device_mesh, tensor.placements)) or _translate(tensor)


def _translate(tensor: "DTensor") -> Placement:
    """For a DTensor that the user computed from ours, or made on a whole DeviceMesh."""
    from torch.distributed.tensor import Replicate, Shard

    device_mesh = tensor.device_mesh
    names = device_mesh.mesh_dim_names or ()
    in_order = device_mesh.mesh.flatten().tolist() == list(
        range(torch.distributed.get_world_size())
    )
    plain = all(type(shard) in (Shard, Replicate) for shard in tensor.placements)
    if not plain or not (device_mesh in _known_meshes or (names and in_order)):
        raise Error(
            f"A DTensor with {tensor.placements} on {device_mesh} has no equivalent spec.",
            "Pass its .full_tensor(), or wrap its .to_local() with ft.from_local.",
        )
    sizes = dict(zip(names, device_mesh.shape, strict=True))
    mesh, owner = _known_meshes.get(device_mesh) or (Mesh(device_mesh.device_type, **sizes), None)
    dims: list[list[str]] = [[] for _ in tensor.shape]
    for axis, shard in zip(names, tensor.placements, strict=True):
        if isinstance(shard, Shard) and mesh.shape[axis] > 1:
            dims[shard.dim].append(axis)
    return Placement(mesh, P(*dims), owner)
