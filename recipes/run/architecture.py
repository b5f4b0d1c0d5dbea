"""Turns a recipe's `model` keys into a model: its functions, and the config that they take."""

import contextlib
import dataclasses
import hashlib
import json
import re
from types import ModuleType
from typing import Any

import torch

import fntrainer as ft
from fntrainer.errors import Error
from fntrainer.ir.globs import Globs
from fntrainer.models import deepseek_v3, hf, llama
from fntrainer.models.hf import _adapter, _causal, _load, _specs
from fntrainer.models.hf._folder import CONFIG, Folder
from fntrainer.recipes.config import files as config
from fntrainer.recipes.config.schema import Recipe
from fntrainer.recipes.data.tokenizer import load_tokenizer

Config = llama.Config | deepseek_v3.Config | _causal.Config

_FAMILIES: dict[str, ModuleType] = {
    "llama": llama,
    "deepseek_v3": deepseek_v3,
    "transformers": _causal,
}
_PROJECTIONS = "*_proj*"
_ROUTER = re.compile(r"router|\.gate$")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def family_of(model: Config) -> ModuleType:
    return next(family for family in _FAMILIES.values() if isinstance(model, family.Config))


def model_of(recipe: Recipe) -> Config:
    """The config of `model.pretrained`, or else the one that the other keys spell out."""
    given = dataclasses.asdict(recipe.model)
    source, revision = given.pop("pretrained"), given.pop("revision")
    if source:
        check_pretrained(recipe)
        return _pretrained(Folder(source, revision), recipe.seq_len)
    if revision:
        raise Error("model.revision is set, but model.pretrained is not.", "Name the model too.")
    name, factor = given.pop("family"), given.pop("rope_factor")
    family = _FAMILIES[name]
    given = {key: value for key, value in given.items() if value is not None}
    fields = {field.name: field for field in dataclasses.fields(family.Config)}
    if foreign := [key for key in given if key not in fields]:
        raise Error(
            f"model.{foreign[0]} does not apply to model.family={name}.",
            "Set it to null, or change model.family.",
        )
    if "vocab_size" not in given:
        given["vocab_size"] = load_tokenizer(recipe.data.tokenizer, recipe.data.version).vocab_size
    required = [key for key, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [f"model.{key}" for key in required if key not in given]:
        raise Error(
            f"model.family={name} needs {', '.join(missing)}.",
            "Set them, or start from the recipe deepseek_v3_tiny.",
        )
    scaling = family.RopeScaling(factor=factor) if factor else None
    model: Config = family.Config(**given, rope_scaling=scaling)
    return model


def facts_of(model: Config) -> dict[str, Any]:
    """What gives its parameters their meaning, as JSON."""
    name = next(name for name, family in _FAMILIES.items() if family is family_of(model))
    if isinstance(model, _causal.Config):
        text = json.dumps(model.folder.json(CONFIG), sort_keys=True)
        return {"family": name, CONFIG: hashlib.sha256(text.encode()).hexdigest()[:16]}
    return {"family": name} | dataclasses.asdict(model) | {"dtype": str(model.dtype)}


def read_weights(model: Config, base: Folder, like: Any) -> Any:
    """Each leaf in the dtype and placement that it has in `like`."""
    if isinstance(model, _causal.Config):
        return model.model.read_params(like)
    return hf.load(base.name, like=like, revision=base.commit)[1]


def as_stored(model: Config, weights: Any, base: Folder, reads_files: bool) -> Any:
    """The shapes `weights`, in the dtypes of the base's files, or else in that of its config."""
    dtypes: dict[str, torch.dtype] = {}
    fields = base.json(CONFIG)
    usual = _DTYPES.get(str(fields.get("dtype") or fields.get("torch_dtype")), torch.float32)
    if reads_files and isinstance(model, _causal.Config):
        dtypes = {name: x.like.dtype for name, x in model.model.stored.tensors.items()}
    elif reads_files:
        dtypes = _load.stored_dtypes(base)

    def stored(path: str, leaf: torch.Tensor) -> torch.Tensor:
        dtype = dtypes.get(path, leaf.dtype if reads_files else usual)
        return leaf.to(dtype) if dtype.itemsize < leaf.element_size() else leaf

    return ft.tree.map_with_path(stored, weights)


def widened(weights: Any) -> Any:
    """The model computes in float32, however its weights are kept."""
    return ft.tree.map(lambda x: x.float() if x.element_size() < 4 else x, weights)


def lora_targets(model: Config, targets: str | list[str], weights: Any) -> list[str]:
    """Models have many names for their projections, so the default finds them by type."""
    if targets != _PROJECTIONS or not isinstance(model, _causal.Config):
        matrices = [path for path, x in ft.tree.leaves_with_path(weights) if x.ndim > 1]
        return [_as_glob(x, matrices) for x in ([targets] if isinstance(targets, str) else targets)]
    return [
        f"{name}.weight"
        for name in _specs.linear_layers(model.module)
        if not (_ROUTER.search(name) or _adapter.is_bypassed(model.module, name))
        and f"{name}.weight" in model.model.shapes
    ]


def check_pretrained(recipe: Recipe) -> None:
    """Comes before any download."""
    given, defaults = map(dataclasses.asdict, (recipe.model, config.load("tiny").model))
    source, _ = given.pop("pretrained"), given.pop("revision")
    if source and (changed := [key for key, value in given.items() if value != defaults[key]]):
        raise Error(
            f"model.{changed[0]} is set, but model.pretrained={source!r} decides the model.",
            "Drop that key, or set model.pretrained=null.",
        )


def _as_glob(target: str, matrices: list[str]) -> str:
    """PEFT names a layer by the end of its path, as in `q_proj`."""
    for glob in (target, f"*.{target}"):
        with contextlib.suppress(Error):
            Globs({glob: True}).select(matrices, "", "")
            return glob
    layers = dict.fromkeys(x.removesuffix(".weight").rpartition(".")[2] for x in matrices)
    raise Error(
        f"lora.targets: {target!r} matches no matrix.",
        f"Give a list such as lora.targets=[a,b], of globs or of these names: {', '.join(layers)}.",
        "Without the key, the linear layers of every block are adapted.",
    )


def _pretrained(base: Folder, seq_len: int) -> Config:
    # Master weights are float32, whatever the files hold.
    with contextlib.suppress(Error):  # What our own models cannot do exactly, transformers' does.
        own: Config = hf.load_config(base.path, torch.float32)
        return own
    model = _causal.Config(base)
    if seq_len > (limit := model.longest_sequence or seq_len):
        raise Error(
            f"seq_len={seq_len:,}, but {base.name!r} has positions for {limit:,} tokens.",
            "Lower seq_len.",
        )
    return model
