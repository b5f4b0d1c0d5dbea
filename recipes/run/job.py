"""A recipe's step, with its data and its initial state."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fntrainer as ft
from fntrainer._jit.lowered import Lowered
from fntrainer.checkpoints.rank_group import RankGroup
from fntrainer.models.hf import _causal
from fntrainer.recipes.config.schema import Recipe
from fntrainer.recipes.data.dataset import Batch, Dataset
from fntrainer.recipes.data.tokenizer import load_tokenizer
from fntrainer.recipes.run import architecture, base, heap
from fntrainer.recipes.run.step import StepBuilder
from fntrainer.runtime.distributed.placed import Abstract
from fntrainer.runtime.distributed.transfer import assemble
from fntrainer.runtime.distributed.world import World, join
from fntrainer.sharding.mesh import current_rank, is_simulated
from fntrainer.sharding.placement import Placement


class Job(StepBuilder):
    """Its first step is `job.step(*job.initial_state(), job.batch(1), *job.frozen)`.

    Building one checks the model, the device and the data, and does not compile. A command that
    does not need `data`, such as `export`, works when the files are gone.
    """

    def __init__(self, recipe: Recipe, needs_data: bool = True) -> None:
        if recipe.device == "cuda" and not torch.cuda.is_available():
            raise ft.Error(
                f"device=cuda, but torch {torch.__version__} finds no CUDA device.",
                "Use device=cpu.",
            )
        architecture.check_pretrained(recipe)
        self.base = base.pin(recipe)
        super().__init__(recipe)
        packs = True
        if isinstance(self.model, _causal.Config):
            self.model.model.read_buffers()
            packs = self.model.separates_documents
        if recipe.dpo.beta and not packs:
            raise ft.Error(
                f"{recipe.model.pretrained!r} cannot keep a pair's two sides apart in one row: it"
                " has recurrent layers, or takes no positions.",
                "Use another model for dpo.beta.",
            )
        self.has_ranks = self.mesh is not None and not is_simulated(self.mesh)
        self.is_rank_zero = not (self.has_ranks and current_rank())
        tokenizer = recipe.data.tokenizer or recipe.model.pretrained
        # The base's tokenizer comes from the same commit as its weights.
        files = (
            str(self.base.path) if self.base and not base.has_own_tokenizer(recipe) else tokenizer
        )
        self.tokenizer = load_tokenizer(files, self.data_version)
        if self.tokenizer.vocab_size > self.model.vocab_size:
            raise ft.Error(
                f"The tokenizer has {self.tokenizer.vocab_size:,} tokens, but the model only "
                f"{self.model.vocab_size:,}.",
                "Raise model.vocab_size, or set data.tokenizer to the model's own.",
            )
        self._needs_data = needs_data
        if needs_data:
            say = (
                functools.partial(print, file=sys.stderr, flush=True) if self.is_rank_zero else None
            )
            self.data = Dataset(
                dataclasses.replace(self.data_settings, tokenizer=tokenizer),
                recipe.seq_len,
                say,
                tokenizer=self.tokenizer,
                vocab_size=self.model.vocab_size,
                wants_pairs=bool(recipe.dpo.beta),
                packs=packs,
            )
            self.max_documents = self.data.max_documents
            if recipe.epochs:
                self.set_steps(self.data.steps_in(recipe.epochs, recipe.batch_size))
        if torch.device(self.device).type == "cpu":
            heap.keep_freed_memory()
        self._init_key, self._lora_key, self.sample_key = ft.random.split(
            ft.random.key(recipe.seed), 3
        )

    @property
    def rereads_base(self) -> bool:
        """Whether a checkpoint is not the whole model: frozen weights or buffers are the base's."""
        is_frozen = bool(self.recipe.lora.rank or self.recipe.dpo.beta)
        return is_frozen or isinstance(self.model, _causal.Config)

    @functools.cached_property
    def group(self) -> RankGroup:
        """The processes that run this job: one, unless the mesh has real ranks."""
        return RankGroup(self._world())

    @functools.cached_property
    def lowered(self) -> Lowered:
        """The very program that training runs, so that the step is traced once."""
        params, opt_state, batch, *frozen = self.arguments
        if self.mesh is None:  # Abstract arguments take the device of any real one.
            batch = {name: torch.empty_like(x, device=self.device) for name, x in batch.items()}
        return self.step.lower(params, opt_state, batch, *frozen)

    @functools.cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The step's arguments as shapes, which on a mesh also say where each part lies."""
        return self.lowered.inputs if self.mesh else self.arguments

    @functools.cached_property
    def frozen(self) -> tuple[Any, ...]:
        """The step's arguments after the batch: with LoRA or DPO, the initial weights."""
        return tuple(map(self._initial_weights, self.inputs[3:]))

    def initial_params(self) -> Any:
        if not self.recipe.lora.rank:
            return self._initial_weights(self.inputs[0])
        shapes = self.arguments[3]
        return self._make(
            lambda key: self.init_adapters(key, shapes), self._lora_key, self.inputs[0]
        )

    def initial_state(self) -> tuple[Any, Any]:
        """The parameters and optimizer state. On a mesh, each rank makes only its own parts."""
        params = self.initial_params()
        return params, self._make(self.optimizer.init, params, self.inputs[1])

    def to_device(self, values: Any) -> Any:
        """On a mesh, values that were loaded like `inputs` are in place already."""
        return values if self.mesh else ft.tree.map(lambda leaf: leaf.to(self.device), values)

    def batch(self, step: int) -> Batch:
        """A real rank reads only the rows that it computes on."""
        read = functools.partial(
            self.data.training_batch, self.recipe.seed, step, self.recipe.batch_size
        )
        if not self.has_ranks:
            return self._send(read())
        rows = functools.cache(lambda start, stop: self._send(read(range(start, stop))))

        def part(name: str, at: tuple[slice, ...]) -> Tensor:
            return rows(at[0].start, at[0].stop)[name][:, at[1]]

        likes = self.inputs[2].items()
        return {name: assemble(like, functools.partial(part, name)) for name, like in likes}

    def validation_batches(self) -> Iterator[Batch]:
        # A microbatch at a time, since a whole batch may not fit in memory.
        spec = self.layout.batch_spec
        ranks = math.prod(self.recipe.mesh.axes[axis] for axis in spec.dims[0])
        each = math.ceil(self.recipe.batch_size / (ranks * self.layout.microbatches))
        read = functools.partial(
            self.data.validation_batches, ranks * each, self.recipe.eval.tokens
        )
        if not self.has_ranks:
            return map(self._send, read())
        assert self.mesh is not None
        first, placement = self.mesh.index(spec.dims[0]) * each, Placement(self.mesh, spec)
        whole = torch.empty(ranks * each, self.recipe.seq_len, dtype=torch.int64, device="meta")

        def joined(own: Tensor) -> Tensor:
            return assemble(Abstract.like(whole, placement), lambda at: own[:, at[1]])

        return (ft.tree.map(joined, batch) for batch in read(range(first, first + each)))

    def _world(self) -> World | None:
        return join(self.mesh.size, "cpu") if self.mesh and self.has_ranks else None

    def _is_packed(self) -> bool:
        return self._needs_data and self.data.packed

    def _as_stored(self, weights: Any) -> Any:
        assert self.base is not None
        return architecture.as_stored(self.model, weights, self.base, reads_files=True)

    def _initial_weights(self, like: Any) -> Any:
        if self.base is None:
            return self._make(self.init_weights, self._init_key, like)
        return self.to_device(architecture.read_weights(self.model, self.base, like))

    def _make(self, fn: Callable[[Any], Any], argument: Any, like: Any) -> Any:
        if self.mesh is None:
            return fn(self.to_device(argument))
        return ft.jit(fn, mesh=self.mesh, backend="eager", out_like=like)(argument)

    def _send(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        # A copy from memory that is not pinned would wait for the device.
        return {n: x.pin_memory().to(self.device, non_blocking=True) for n, x in batch.items()}
