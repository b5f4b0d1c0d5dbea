"""Every pass, in order. A string stands for the user's transforms of that phase."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fntrainer.compiler.attention.expand import expand_attention
from fntrainer.compiler.attention.masks import settle_masks
from fntrainer.compiler.auto.choose import choose_layouts
from fntrainer.compiler.casts import sink_casts
from fntrainer.compiler.chunk_loss.unroll import chunk_loss
from fntrainer.compiler.effects import return_effects
from fntrainer.compiler.experts.expand import expand_experts
from fntrainer.compiler.fold.fold import fold_layers
from fntrainer.compiler.fold.unfold import unfold_layers
from fntrainer.compiler.lower.channels_last import channels_last
from fntrainer.compiler.lower.cheap_ops import recompute_cheap_ops
from fntrainer.compiler.lower.checkpoints import recompute_checkpoints
from fntrainer.compiler.lower.finish import assign_memory, cpu_matmul
from fntrainer.compiler.lower.schedule import emit_instructions
from fntrainer.compiler.place.scatters import align_scatters
from fntrainer.compiler.place.stages import assign_stages, infer_staging
from fntrainer.compiler.spmd.merge import merge_collectives
from fntrainer.compiler.spmd.partition import assign_storage, split_mesh, split_microbatches
from fntrainer.compiler.spmd.pins import pin_gathers
from fntrainer.compiler.spmd.segments import assign_segments
from fntrainer.compiler.unknown_ops import find_unknown_ops
from fntrainer.compiler.unroll_loops import unroll_loops
from fntrainer.cost.requests import AutoSharding
from fntrainer.ir.program import Program
from fntrainer.ir.requests import Microbatching, Request, Sharding, Staging
from fntrainer.ir.transform import TransformPhase


@dataclass(frozen=True)
class Pass:
    """A built-in pass. The diff of a transform includes those of the passes that serve it."""

    run: Callable[[Any], Program]
    serves: type[Request] | None = None
    optional: bool = False
    looks_ahead: bool = False  # It tries out the passes after it, as a transform may.

    @property
    def name(self) -> str:
        return self.run.__name__


PASSES: tuple[Pass | TransformPhase, ...] = (
    # GlobalProgram: one graph, on whole tensors.
    "rewrite",
    "annotate",
    Pass(settle_masks),
    Pass(align_scatters, serves=Staging),
    Pass(return_effects),
    Pass(unroll_loops),
    Pass(sink_casts),
    Pass(find_unknown_ops),
    Pass(infer_staging),
    Pass(choose_layouts, serves=AutoSharding, looks_ahead=True),
    Pass(assign_storage),
    Pass(fold_layers, optional=True),
    Pass(assign_segments),
    Pass(pin_gathers),
    Pass(split_microbatches, serves=Microbatching),
    Pass(split_mesh, serves=Sharding),
    # LocalProgram: a rank's graph, with its collectives as nodes.
    Pass(expand_attention, serves=Sharding),
    Pass(merge_collectives, optional=True),
    Pass(expand_experts),
    Pass(chunk_loss, optional=True),
    Pass(unfold_layers),
    Pass(assign_stages, serves=Staging),
    Pass(recompute_checkpoints),
    "local",
    Pass(recompute_cheap_ops, optional=True),
    Pass(emit_instructions),
    # ScheduledProgram: regions, and the instructions that call them and communicate.
    "schedule",
    "capture",
    Pass(channels_last, optional=True),
    Pass(cpu_matmul, optional=True),
    Pass(assign_memory),
)
