"""Finding a model's files, and reading its config, without a framework."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.config.model import ModelConfig
from workbench.errors import InputError
from workbench.models.hub import cached, download
from workbench.progress import OnProgress, ignore
from workbench.storage import read_json_object

DEFAULT_LENGTH = 8192
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]  # `model_code` guards the last
# A download that was stopped before these had all arrived goes on. Other tools may never have fetched the rest.
_NEEDED_FILES = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "chat_template.*", "*.index.json"]
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_folder(
    model: str, weights: bool = True, on_progress: OnProgress = ignore, revision: str | None = None
) -> Path:
    """The model's folder, downloaded if need be. Without `weights`, only its config and tokenizer are needed."""
    if not model.strip():
        raise InputError("--model", "no model was given", "Give a Hub id or a folder.")
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or not _HUB_ID.fullmatch(model):
            raise InputError(model, "is neither a model's folder nor a Hub id", "Check the path, or give owner/name.")
        patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
        folder = _cached(model, weights, revision) or download(model, patterns, on_progress, revision)
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(model, "is an adapter", "Give its base model, and the adapter as --start-from.")
        raise InputError(model, "has no config.json", "Give a model in transformers' or mlx-lm's format.")
    if weights and not weight_files(folder):
        raise InputError(
            model, "lacks safetensors weights, and pickled ones are never loaded", "Choose a model that has them."
        )
    _refuse_detours(model, folder)
    return folder


def downloaded_folder(model: str) -> Path | None:
    """The folder that a Hub id stands for now, if it has been downloaded."""
    return _cached(model, weights=True)


def hub_adapter(name: str) -> Path | None:
    """The folder of an adapter on the Hub, downloaded if need be. None for anything else."""
    if not _HUB_ID.fullmatch(name) or os.path.lexists(name) or _cached(name, weights=False):
        return None
    folder = download(name, [*_SMALL_FILES, "adapter*.safetensors"], ignore)
    if not (folder / "adapter_config.json").is_file():
        return None
    for path in filter(Path.is_file, (folder / "adapter_config.json", folder / "tuning.json")):
        for base in map(read_json_object(path).get, ("base_model_name_or_path", "model")):
            if isinstance(base, str) and os.path.lexists(os.path.expanduser(base)):  # noqa: PTH111  (never raises)
                fix = f"If you mean that, fetch it with `hf download {name} --local-dir FOLDER`, and give the folder."
                raise InputError(name, "is on the Hub, but names a base model on this machine", fix)
    return folder


def model_config(model: str) -> dict[str, Any]:
    """The content of the model's config.json."""
    """The model's config.json, with infinities as floats: transformers 5 saves them as {"__float__": "Infinity"}."""

    def untagged(section: dict[str, Any]) -> Any:
        return float(section["__float__"]) if section.get("__float__") in ("Infinity", "-Infinity", "NaN") else section

    config = read_json_object(model_folder(model, weights=False) / "config.json")
    return json.loads(json.dumps(config), object_hook=untagged)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a config."""
    return config.get("text_config") or config


def context_length(config: dict[str, Any]) -> int | None:
    """The most tokens the model was made for, where its config says."""
    text = text_config(config)
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return next((text[name] for name in names if text.get(name)), None)


def length_limit(config: ModelConfig) -> int:
    """`max_length` as resolved. A length that the model's positions don't reach is refused."""
    context = context_length(model_config(config.model))
    if context is None:
        return config.max_length or DEFAULT_LENGTH
    reach = int(context * config.rope_factor) if config.rope_scaling and config.rope_factor else context
    if config.max_length is None:
        return min(reach, DEFAULT_LENGTH)
    if config.max_length > reach and not (config.rope_scaling and config.rope_factor is None):
        fix = "Raise --rope-factor" if config.rope_scaling else "Add --rope-scaling yarn"
        what = f"{config.max_length} is past the model's limit of {reach} tokens"
        raise InputError("--max-length", what, f"{fix}, or give {reach} or less.")
    return config.max_length


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the whole model, or none if one is missing."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index, found = folder / "model.safetensors.index.json", sorted(folder.glob("model*.safetensors"))
    if index.is_file():
        shards = sorted(set(map(str, read_json_object(index).get("weight_map", {}).values())))
        if all(shard.endswith(".safetensors") and (folder / shard).is_file() for shard in shards):
            return [folder / shard for shard in shards]
    # Some converted repositories keep the original's index beside a whole set of shards of their own.
    counts = {int(numbered[1]) for path in found if (numbered := re.search(r"-\d+-of-(\d+)\.", path.name))}
    return found if counts == {len(found)} or not (counts or index.is_file()) else []


def _refuse_detours(model: str, folder: Path) -> None:
    """Ways in which a model's files lead transformers to a pickle or to code, whatever it is told."""
    if (folder / "adapter_model.bin").exists():
        raise InputError(model, "holds a pickled adapter, which is never loaded", "Remove adapter_model.bin.")
    if detour := next(_detours(read_json_object(folder / "config.json")), None):
        key, what = detour
        raise InputError(model, what, f"Remove {key} from its config.json, or choose another model.")


def _detours(section: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each such key of a config, at any depth, with what it does."""
    for key, value in section.items():
        if key == "transformers_weights" and value and not str(value).endswith(".safetensors"):
            yield key, f"its config names the weights {value}, which may be pickled"
        elif "_implementation" in key and "/" in str(value):
            yield key, f"its config asks for code from the Hub ({value})"
    for value in section.values():
        if isinstance(value, dict):
            yield from _detours(value)


def _cached(model: str, weights: bool, revision: str | None = None) -> Path | None:
    """A downloaded model is used as it is, so that it needs no network."""
    folder = cached(model, _NEEDED_FILES, revision)
    if not (folder and (folder / "config.json").is_file()):
        return None
    has_tokenizer = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return folder if has_tokenizer and (not weights or weight_files(folder)) else None
