"""A model's files, in a local folder or on the hub."""

import json
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from fntrainer.errors import Error
from fntrainer.models._hub import download

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json"),
)
SETTINGS_FILES = (
    *(GENERATION, "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "normalizer.json"),
)

_MAX_JSON_BYTES = 100_000_000
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Name = str | os.PathLike[str]


class Folder:
    """A model on the hub is fetched a few files at a time, all from the commit first seen."""

    def __init__(self, name: Name, revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise Error(f"A model is named by a folder or its name on the hub, not by {name!r}.")
        self.name, self.path = os.fspath(name), Path(os.path.expanduser(name))
        self.commit: str | None = None  # For a model on the hub.
        if not os.path.exists(self.path):
            if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
                raise Error(f"The model folder {self.name!r} does not exist.")
            self.path = download("model", name, [CONFIG], revision)
            self.commit = self.path.name
        elif revision is not None:
            raise Error(
                f"The model {self.name!r} is a folder here, so it has no revision {revision!r}.",
                "Leave the revision out.",
            )
        elif not self.path.is_dir():
            raise Error(f"The model {self.name!r} is a file.", "Name the folder that holds it.")
        if not (self.path / CONFIG).is_file():
            advice = "Name a folder that hf.save or transformers' save_pretrained wrote."
            if (self.path / "adapter_config.json").is_file():
                advice = "It is only an adapter. Merge it into its base, and name that model."
            elif (self.path / "config.yaml").is_file() and (self.path / "checkpoints").is_dir():
                command = shlex.join(["fntrainer", "export", str(self.path / "config.yaml")])
                advice = (
                    f"It is a run's folder. Run `{command}`, and name the folder that it writes."
                )
            raise Error(f"The model {self.name!r} has no {CONFIG}.", advice)

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that the model has, which are now on disk."""
        wanted = list(names)
        if self.commit and not all((self.path / name).is_file() for name in wanted):
            download("model", self.name, wanted, self.commit)
        return [name for name in wanted if os.path.isfile(self.path / name)]

    def serving_files(self) -> list[str]:
        """What a server reads beside the config and the weights, which is now on disk."""
        found = self.fetch([*TOKENIZER_FILES, *SETTINGS_FILES, f"{TEMPLATES}/"])
        return found + [f"{TEMPLATES}/{x.name}" for x in self.path.glob(f"{TEMPLATES}/*.jinja")]

    def json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            with path.open("rb") as file:
                raw = file.read(_MAX_JSON_BYTES + 1)
            if len(raw) > _MAX_JSON_BYTES:
                raise Error(f"{path} is over the limit of {_MAX_JSON_BYTES:,} bytes.")
            found = json.loads(raw)
        except OSError as error:
            raise Error(f"{path} cannot be read: {error.strerror}.") from None
        except RecursionError:
            raise Error(f"{path} is nested too deeply.") from None
        except ValueError as error:
            raise Error(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(found, dict):
            raise Error(f"{path} is not a JSON object.")
        return found

    def check_shard_name(self, name: object) -> None:
        """Refuses an entry of the index, unless it is a safetensors file inside the folder."""
        place = f"{self.path / INDEX} names {name!r}"
        if not isinstance(name, str) or "\0" in name:
            raise Error(f"{place}, which is not a file's name.")
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts:
            raise Error(f"{place}, which is outside its folder.")
        if not any(map(Path(os.path.realpath(self.path / name)).is_relative_to, self._roots())):
            raise Error(f"{place}, which links outside its folder.", "Copy or hard-link it there.")
        if relative.suffix != ".safetensors":
            raise Error(f"{place}, which is not a .safetensors file.")

    def _roots(self) -> list[Path]:
        root = self.path.resolve()
        # The hub's cache keeps a snapshot as links to files elsewhere in that cache.
        is_snapshot = root.match("models--*/snapshots/*")
        return [root, root.parents[2]] if is_snapshot else [root]
