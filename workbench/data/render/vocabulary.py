"""A model's tokenizer, as transformers builds it.

transformers adjusts tokenizers by model family, and importing it takes seconds. So it runs once for each model, and
what it built is kept for the `tokenizers` library to load by itself.
"""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from workbench import paths, storage
from workbench.errors import InputError
from workbench.macos import without_finder_files
from workbench.models.model_code import require_consent

log = logging.getLogger(__name__)

# A folder with this file holds a tokenizer that we saved, which needs no adjusting.
SAVED = "rendering.json"
_VERSION = 1
_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*chat_template*", "config.json", "generation_config.json")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    named: dict[str, str]  # bos_token, eos_token and the like, which templates use
    stop_tokens: tuple[int, ...]  # as the model declares them
    template: str | None
    fingerprint: str

    def save(self, folder: Path, **extra: Any) -> None:
        self.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **self.named}
        storage.write_text(folder / "tokenizer_config.json", json.dumps(config, indent=2, ensure_ascii=False) + "\n")
        fields = {name: getattr(self, name) for name in ("named", "stop_tokens", "template", "fingerprint")}
        storage.write_versioned(folder / SAVED, fields | extra, _VERSION)


def load_vocabulary(folder: Path) -> Vocabulary:
    saved = read_saved(folder)
    if saved:
        try:
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(folder, f"its tokenizer can't be read ({error})", "Restore tokenizer.json.") from None
        stop_tokens = tuple(saved["stop_tokens"])
        return Vocabulary(tokenizer, saved["named"], stop_tokens, saved["template"], saved["fingerprint"])

    fingerprint = _fingerprint(folder)
    cached = paths.home() / "cache" / "tokenizers" / fingerprint
    with suppress(InputError):
        if read_saved(cached):
            return load_vocabulary(cached)
    if cached.exists():
        log.warning("The cache of this model's tokenizer is damaged, so it is made again.")
    vocabulary = _build(folder, fingerprint)
    # Keeping it only saves time: another process may get there first, or the folder may be read-only.
    with suppress(OSError), storage.new_folder(cached, replace=True) as scratch:
        vocabulary.save(scratch)
    return vocabulary


def read_saved(folder: Path) -> dict[str, Any]:
    return storage.read_versioned(folder / SAVED, _VERSION) if (folder / SAVED).is_file() else {}


def read_response_template(folder: Path) -> dict[str, Any] | None:
    """How transformers is to parse the model's replies, if the model says so."""
    config = folder / "tokenizer_config.json"
    return storage.read_json_object(config).get("response_template") if config.is_file() else None


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(version("transformers").encode())
    for file in without_finder_files({file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()}):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:24]


def _build(folder: Path, fingerprint: str, trusted: bool = False) -> Vocabulary:
    from transformers import AutoTokenizer

    fix = "Choose a model that has a tokenizer.json."
    try:
        # Mistral's fields format has neither a Jinja template nor a `tokenizers` backend.
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, mistral_format=False)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:
        described = folder / "tokenizer_config.json"
        if not trusted and described.is_file() and "auto_map" in storage.read_json_object(described):
            require_consent(str(folder), folder)
            return _build(folder, fingerprint, trusted=True)
        raise InputError(folder, f"its tokenizer can't be loaded ({str(error).strip()[:200]})", fix) from None
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
        raise InputError(folder, "has no tokenizer files", fix)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    named = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    declared = [loaded.eos_token_id]
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            ids = storage.read_json_object(folder / name).get("eos_token_id")
            declared += ids if isinstance(ids, list) else [ids]
    # A config's default id can be that of an ordinary word.
    added = tokenizer.get_added_tokens_decoder()
    stop_tokens = tuple(dict.fromkeys(token for token in declared if token in added))
    template = loaded.chat_template
    if not template and (folder / "chat_template.json").is_file():  # where older processors keep theirs
        template = storage.read_json_object(folder / "chat_template.json").get("chat_template")
    if isinstance(template, dict):
        template = template.get("default")
    return Vocabulary(tokenizer, named, stop_tokens, template, fingerprint)
