"""Config files as people bring them: JSON or YAML, ours or another tool's."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workbench.config.other_tools import TOOLS
from workbench.config.other_tools.conversion import Conversion
from workbench.config.settings import describe
from workbench.config.train import FORMAT_VERSION, TrainConfig
from workbench.errors import InputError
from workbench.storage import read_json_object


class LoadedConfig(NamedTuple):
    config: TrainConfig
    notices: list[str]  # a line for each key that could not be carried over


def read_config(file: str | Path, local_files: bool = True) -> LoadedConfig:
    """The settings in a file. Those of mlx-lm, LlamaFactory and Axolotl are converted.

    Without `local_files`, no other file that it names is opened.
    """
    path = Path(file)
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    values = read_yaml(path) if is_yaml else read_json_object(path)
    foreign_keys = set() if "format_version" in values else values.keys() - describe(TrainConfig).keys()
    for tool in TOOLS:
        if foreign_keys & tool.MARKS:
            conversion = Conversion(values, path, tool.NAME, local_files)
            tool.convert(conversion)
            return LoadedConfig(*conversion.finish(tool.HARMLESS))
    if not is_yaml:
        return LoadedConfig(TrainConfig.load(path), [])
    if (version := values.pop("format_version", "1")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(path, f"format version {version} is unknown to this release", "Upgrade Fine-tune Workbench.")
    return LoadedConfig(TrainConfig.from_dict(values, where=path), [])


def read_yaml(path: Path) -> dict[str, Any]:
    """A mapping whose values are all text, lists and mappings."""
    try:
        # Every setting parses its own text, and YAML's guesses would turn `packing: off` into false.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise InputError(path, f"can't be read ({error.strerror})", "Check the path.") from None
    except yaml.reader.ReaderError as error:
        what = f"is not UTF-8 text ({error.reason}, at position {error.position})"
        raise InputError(path, what, "Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(getattr(error, "problem", error)).split())
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(where, f"is not valid YAML ({cause})", "Repair the file.") from None
    if not isinstance(content, dict):
        raise InputError(path, "holds no settings", "It should have lines such as `rank: 16`.")
    return {key: value for key, value in content.items() if value not in ("", "~", "null", "Null", "NULL")}
