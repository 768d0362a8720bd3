"""A program written against the first release keeps working: its names, arguments, flags and JSON keys are there."""

import inspect
import json
from pathlib import Path

import pytest

import workbench
from tests.released import surface
from workbench.cli import parse

NAMES = json.loads(Path(__file__).with_name("names.json").read_text())


def refused_arguments(function, released):
    """Those of a released signature, such as "a, b=, *, c=", that `function` doesn't take as it did."""
    positional, _, keywords = (part.replace(",", " ").split() for part in released.partition("*,"))
    positional, keywords = ([name for name in names if "*" not in name] for names in (positional, keywords))
    required = [name for name in positional + keywords if not name.endswith("=")]
    calls = {
        "the required ones alone": ((), required),
        "by position": (positional, [name for name in required if name in keywords]),
        **{name: ((), [*required, name]) for name in positional + keywords},
    }
    refused = []
    for label, (by_position, by_name) in calls.items():
        try:
            signature = inspect.signature(function, follow_wrapped=False)
            signature.bind(*by_position, **{name.rstrip("="): None for name in by_name})
        except TypeError:
            refused.append(label)
    return refused


@pytest.mark.parametrize("name", NAMES["exports"])
def test_the_package_exports_each_name_with_its_arguments(name):
    exported, released = getattr(workbench, name), NAMES["exports"][name]
    assert released is None or not refused_arguments(exported, released)


def test_objects_keep_their_attributes_and_a_run_its_keys(released):
    objects, lost = surface.public_objects(released), []
    for kind, attributes in NAMES["attributes"].items():
        for name, parameters in attributes.items():
            if not hasattr(objects[kind], name):
                lost.append(f"{kind}.{name}")
            elif parameters is not None and (refused := refused_arguments(getattr(objects[kind], name), parameters)):
                lost.append(f"{kind}.{name}({refused})")
    lost += set(NAMES["run folder"]) - surface.run_folder_keys(objects["Run"])
    assert not lost, ", ".join(lost)


def test_settings_are_taken_under_their_released_names(released):
    settings = NAMES["settings"]
    config = workbench.TrainConfig(**settings["TrainConfig"]).replace(**settings["TrainConfig"])
    assert config == workbench.TrainConfig(failed_calls="train")  # today's default leaves refused calls untrained
    workbench.Chat("finished", **settings["Chat"])
    assert workbench.evaluate("finished", **settings["evaluate"] | {"generate": False}).figures["loss"].count


@pytest.mark.parametrize("command", NAMES["commands"])
def test_a_command_takes_each_of_its_flags(command):
    released = NAMES["commands"][command]
    switches = [flag for flag, values in released["flags"].items() if not values]
    valued = [word for flag, values in released["flags"].items() for value in values for word in (flag, value)]
    for words in (switches, valued):
        parse([*command.split(), *released["needs"], *words])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] if name == "doctor" else []) for name in NAMES["json"]]
)
def test_json_output_keeps_its_keys(released, name):
    printed = surface.json_output(surface.json_commands(released)[name])
    assert set(NAMES["json"][name]) - surface.key_paths(printed) == set()
