"""Optimizers as pairs of pure functions, with optax's contract, argument names and defaults.

opt = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4))
state = opt.init(params)
updates, state = opt.update(grads, state, params)
params = optim.apply_updates(params, updates)
"""

from fntrainer.optim._base import GradientTransformation, apply_updates
from fntrainer.optim._clipping import clip_by_global_norm, global_norm
from fntrainer.optim._combining import chain, freeze, partition, skip_nonfinite
from fntrainer.optim._moments import adam, adamw, ema, sgd
from fntrainer.optim._muon import muon
from fntrainer.optim._schedules import (
    constant_schedule,
    cosine_decay_schedule,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "GradientTransformation",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "ema",
    "freeze",
    "global_norm",
    "join_schedules",
    "linear_schedule",
    "muon",
    "partition",
    "sgd",
    "skip_nonfinite",
    "warmup_cosine_decay_schedule",
]
