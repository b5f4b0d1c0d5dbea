"""A recipe's training step, from the recipe alone: no data is read and no rank is started."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

import fntrainer as ft
from fntrainer import optim
from fntrainer._jit.lowered import Lowered
from fntrainer.models import deepseek_v3, lora
from fntrainer.models.hf import _causal
from fntrainer.models.hf._folder import Folder
from fntrainer.recipes.config.schema import Recipe
from fntrainer.recipes.data import sources
from fntrainer.recipes.data.dataset import Batch
from fntrainer.recipes.data.density import MOST_DOCUMENTS
from fntrainer.recipes.run import architecture, data_version, preference
from fntrainer.recipes.run.layout import Layout
from fntrainer.recipes.run.optimizer import optimizer_of, schedule_of, steps_taken


class StepBuilder:
    """`step` is the jitted step on `mesh`, and `arguments` are its arguments as shapes.

    They are `params`, `opt_state` and `batch`. With LoRA, `params` are the adapters, and the
    model's own weights follow as `frozen`. In DPO, `frozen` is the reference, with or without LoRA.
    """

    def __init__(self, recipe: Recipe, hardware: ft.Hardware | None = None) -> None:
        self.recipe = recipe
        self.data_version = data_version.for_training(recipe)
        # A recipe for GPUs can be lowered and planned where there are none.
        has_gpu = recipe.device != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if has_gpu else "cpu")
        self.data_settings = dataclasses.replace(recipe.data, version=self.data_version)
        self.model = architecture.model_of(dataclasses.replace(recipe, data=self.data_settings))
        self.family = architecture.family_of(self.model)
        self.layout = Layout(recipe, self.model, self.device, lambda: self.lowered, hardware)
        self.mesh = self.layout.mesh
        self.tokens_per_step = recipe.batch_size * recipe.seq_len
        # Until the data is read, this only tells a plan which kernel will run.
        self.max_documents: int | None = MOST_DOCUMENTS
        self.set_steps(recipe.steps)
        self.step = ft.jit(
            self._step,
            *self.layout.for_training(),
            mesh=self.mesh,
            backend=recipe.backend,
            donate_argnums=(0, 1),
        )

    def set_steps(self, steps: int) -> None:
        """`epochs` gives the run's length only once the data is read. Call it before tracing."""
        self.recipe = dataclasses.replace(self.recipe, steps=steps)
        self._schedule = schedule_of(self.recipe.optimizer, steps)
        self.optimizer = optimizer_of(self.recipe.optimizer, self._schedule)

    @functools.cached_property
    def arguments(self) -> tuple[Any, ...]:
        key, shape = ft.random.key(0), (self.recipe.batch_size, self.recipe.seq_len)
        is_packed = bool(self.recipe.dpo.beta) or self._is_packed()
        names = ["tokens", "labels", *["segment_ids"] * is_packed]
        batch = {name: torch.empty(shape, dtype=torch.int64, device="meta") for name in names}
        params, frozen = ft.eval_shape(self.init_weights, key), []
        if self.recipe.lora.rank:
            params, frozen = ft.eval_shape(self.init_adapters, key, params), [params]
        elif self.recipe.dpo.beta:
            frozen = [ft.eval_shape(self.init_weights, key)]
        if frozen and self.recipe.model.pretrained and self.data_version > 1:
            frozen = [self._as_stored(frozen[0])]
        return params, ft.eval_shape(self.optimizer.init, params), batch, *frozen

    @functools.cached_property
    def lowered(self) -> Lowered:
        return self.step.lower(*self.arguments)

    def init_weights(self, key: Tensor) -> Any:
        return self.family.init(key, self.model)

    def init_adapters(self, key: Tensor, weights: Any) -> Any:
        assert self.recipe.lora.rank is not None
        targets = architecture.lora_targets(self.model, self.recipe.lora.targets, weights)
        return lora.init(key, weights, self.recipe.lora.rank, targets)

    def weights(self, params: Any, frozen: Any = None, *, merged: bool = False) -> Any:
        """What the model computes with: `params`, or with LoRA, `frozen` plus the adapters."""
        if not self.recipe.lora.rank:
            return params
        adapt = lora.merge if merged else lora.attach
        return adapt(architecture.widened(frozen), params, self.recipe.lora.alpha)

    def dpo_loss(self, params: Any, batch: Batch, frozen: Any) -> tuple[Tensor, dict[str, Any]]:
        assert self.recipe.dpo.beta is not None

        def losses(weights: Any) -> Tensor:
            logits = self.family.apply(weights, batch["tokens"], self.model, batch["segment_ids"])
            with ft.scope("loss"):
                return preference.token_losses(logits, batch["labels"])

        reference = losses(architecture.widened(frozen))
        policy = losses(self.weights(params, frozen))
        with ft.scope("loss"):
            return preference.dpo_loss(reference - policy, batch, self.recipe.dpo.beta)

    def _as_stored(self, weights: Any) -> Any:
        """A plan fetches no weights, and goes by the base's config."""
        assert self.recipe.model.pretrained is not None
        base = Folder(self.recipe.model.pretrained, self.recipe.model.revision)
        return architecture.as_stored(self.model, weights, base, reads_files=False)

    def _is_packed(self) -> bool:
        return sources.is_packed(self.data_settings)

    def _step(
        self, params: Any, opt_state: Any, batch: Batch, frozen: Any = None
    ) -> tuple[Any, Any, dict[str, Any]]:
        differentiated = ft.value_and_grad(self._loss, has_aux=True)
        key = self._dropout_key(opt_state)
        with ft.ops.max_documents(self.max_documents):
            (loss, extras), grads = differentiated(params, batch, frozen, key)
        metrics: dict[str, Any] = {
            "loss": loss,
            # The norm lets `verify` see a wrong scale, which clipping and Adam would both hide.
            "grad_norm": optim.global_norm(grads),
            "learning_rate": self._schedule(steps_taken(opt_state)),
        }
        updates, opt_state = self.optimizer.update(grads, opt_state, params)
        params = optim.apply_updates(params, updates)
        metrics["skipped_steps"] = opt_state.total_skips
        metrics["consecutive_skips"] = opt_state.consecutive_skips
        metrics |= extras
        if (counts := extras.get("expert_counts")) and frozen is None:
            # A skipped step's routes came from values that were not finite.
            rate = (opt_state.consecutive_skips == 0) * self.recipe.optimizer.router_bias_rate
            params = deepseek_v3.update_bias(params, counts, rate)
        return params, opt_state, metrics

    def _dropout_key(self, opt_state: Any) -> Tensor | None:
        """A function of the step's number, so that a resumed run draws the same."""
        if not (isinstance(self.model, _causal.Config) and self.model.trains_differently):
            return None
        number = steps_taken(opt_state) + opt_state.total_skips
        # The first three keys of a seed make the weights, the adapters and the samples.
        key = ft.random.split(ft.random.key(self.recipe.seed).to(number.device), 4)[3]
        return ft.random.fold_in(key, number)

    def _loss(
        self, params: Any, batch: Batch, frozen: Any, key: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        if self.recipe.dpo.beta:
            return self.dpo_loss(params, batch, frozen)
        weights = self.weights(params, frozen)
        if isinstance(self.model, deepseek_v3.Config):
            loss, counts = deepseek_v3.loss_with_counts(weights, batch, self.model)
            return loss, {"expert_counts": counts} if counts else {}
        if isinstance(self.model, _causal.Config):
            return _causal.loss(weights, batch, self.model, key), {}
        return self.family.loss(weights, batch, self.model), {}
