"""`workbench space`, with the real Hub client against the stand-in."""

from importlib.metadata import version

import yaml

from tests.hub import Repo
from workbench.cli import main


def test_one_command_pushes_a_private_space(hub, capsys):
    assert main(["space", "--repo", "demo"]) == 0
    assert capsys.readouterr().out == f"{hub.url}/spaces/ada/demo\n"
    space = hub.repos["spaces/ada/demo"]
    about = yaml.safe_load(space.files["README.md"].split(b"---")[1])
    assert space.private and (about["sdk"], about["sdk_version"]) == ("gradio", version("gradio"))
    assert {about["app_file"], "tabs/demo_page.py", "workbench/assets/samples/pirate-chat.jsonl"} < space.files.keys()
    assert b"Apache License" in space.files["LICENSE"] and not any(name.endswith(".pyc") for name in space.files)
    wanted = space.files["requirements.txt"].decode().split()
    assert {f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "peft", "gradio")} < set(wanted)
    assert not any(line.startswith(("mlx", "pytest", "finetune")) for line in wanted)


def test_bad_places_get_one_message(tmp_path, capsys):
    (tmp_path / "mine").touch()
    for flags, message in [
        ([], "Give --out"),
        (["--out", str(tmp_path)], "is not empty"),
        (["--repo", "demo", "--model", str(tmp_path)], "public model's Hub id"),
    ]:
        assert main(["space", *flags]) == 2 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_free_account_is_told_what_a_new_space_needs_and_updates_one_that_exists(hub, capsys):
    hub.paid_plan = False
    assert main(["space", "--repo", "demo"]) == 2
    assert "A new Gradio Space needs PRO" in capsys.readouterr().err and not hub.repos
    space = hub.repos["spaces/ada/demo"] = Repo(private=True)
    assert main(["space", "--repo", "demo"]) == 0
    assert "app.py" in space.files
