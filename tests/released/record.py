"""Wrote this folder's files.tar.xz, losses.json and names.json. They are what the first release did, so never write
them with a later one:

    git worktree add ../release ae9a572
    PYTHONPATH=../release python tests/released/record.py
"""

import argparse
import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import archive
import surface

import workbench
from tests import tiny
from tests.reading import agent_logs
from workbench import cli
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.evaluation import EvalConfig
from workbench.config.settings import describe
from workbench.engines.protocol import Engine

HERE = Path(__file__).parent
SMALL = {"rank": 2, "lr": 1e-2, "batch_size": 2, "steps": 4, "eval_every": 2, "keep_last": 1, "dtype": "float32"}
GRANITE = {  # as ibm-granite/granite-4.0-350m spells its config
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.263,
    "logits_scaling": 4,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
}


def write_models(folder):
    tiny.make_model(folder / "qwen2", dtype="bfloat16")
    narrow = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "tie_word_embeddings": True}
    tiny.make_model(folder / "llama", "llama", **narrow)
    tiny.make_model(folder / "idefics3", "idefics3", dtype="bfloat16")
    tiny.FAMILIES["granite"] = ("granitemoehybrid", GRANITE)
    file = tiny.make_model(folder / "granite", "granite", dtype="bfloat16") / "config.json"
    config = json.loads(file.read_text()) | GRANITE
    del config["rope_parameters"], config["time_step_limit"]
    file.write_text(json.dumps(config, indent=2))


def write_data(folder):
    def write(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def says(role, content):
        return [{"role": role, "content": content}]

    asked = {n: says("user", f"What is {n}?") for n in range(1, 13)}
    write("chats.jsonl", ({"messages": asked[n] + says("assistant", "good " * n)} for n in asked))
    answers = {"chosen": says("assistant", "The weather is good"), "rejected": says("assistant", "nothing")}
    write("pairs.jsonl", ({"prompt": asked[n], **answers} for n in asked))
    write("prompts.jsonl", ({"prompt": asked[n], "answer": str(n)} for n in asked))
    for name in ("claude", "codex", "pi"):
        write(f"logs/{name}.jsonl", agent_logs.ALL[name])
    for n in range(6):
        (folder / f"{n}.png").write_bytes(tiny.picture_bytes(n))
        os.utime(folder / f"{n}.png", (archive.MODIFIED, archive.MODIFIED))
    look = says("user", [{"type": "image"}, {"type": "text", "text": "What is that?"}])
    write("images.jsonl", ({"messages": look + says("assistant", f"a {n}"), "images": [f"{n}.png"]} for n in range(6)))


def write_runs(root):
    """All but "finished" are stopped after two of their four steps."""
    models, data, runs = root / "models", root / "data", root / "home/runs"

    def stop(trainer, metrics):
        if metrics["step"] == 2:
            trainer.stop("Stopped.")

    def train(name, callbacks=(stop,), **settings):
        usual = SMALL | {"model": models / "qwen2", "data": data / "chats.jsonl", "engine": "torch"}
        workbench.train(out=runs / name, callbacks=callbacks, **usual | settings)

    grpo = {"reward": "length:12", "generations": 4, "max_new_tokens": 6, "beta": 0.1}
    for engine in ("torch", "mlx"):
        train(f"sft-{engine}", engine=engine, sample_prompt="What is 3?", max_new_tokens=3)
        train(f"dpo-{engine}", engine=engine, objective="dpo", data=data / "pairs.jsonl")
        train(f"grpo-{engine}", engine=engine, objective="grpo", data=data / "prompts.jsonl", **grpo)
        train(f"images-{engine}", engine=engine, model=models / "idefics3", data=data / "images.jsonl")
        train(f"logs-{engine}", engine=engine, data=data / "logs", max_length=1024)
        train(f"full-{engine}", engine=engine, model=models / "llama", method="full")
    train("granite-mlx", engine="mlx", model=models / "granite")
    train("4bit-mlx", engine="mlx", bits=4)
    train("dora-torch", method="dora", data=[data / "chats.jsonl", "kept"], data_weights=[0.5, 2], val_fraction=0.2)
    train("finished", callbacks=())
    train("child-torch", start_from="finished")
    train("rows-torch", data=(), examples=[{"question": f"After {n}?", "answer": str(n + 1)} for n in range(12)])


def write_files(root):
    def command(*words):
        assert cli.main(list(map(str, words))) == 0

    write_models(root / "models")
    write_data(root / "data")
    command("data", "import", root / "data/chats.jsonl", "--name", "kept")
    write_runs(root)
    workbench.Run.find("images-torch").config.replace(
        sample_prompt="What is that?", sample_picture=root / "data/0.png", fetch_pictures=True
    ).save(root / "config.json")
    command("eval", "finished", "--data", root / "data/chats.jsonl", "--limit", 3, "--max-tokens", 3)
    command("export", "finished", "--out", root / "export")
    base = ["--model", root / "models/llama", "--data", root / "data/chats.jsonl", "--rank", 1, "--engine", "torch"]
    command("sweep", "--name", "search", *base, "--vary", "lr=1e-3..1e-2", "--trials", 2, "--trial-steps", 2)
    command("compare", "--name", "grid", *base, "--bits", "none", "--steps", 3, "--keep-last", 1)
    for run in (root / "home/runs").iterdir():
        if run.is_symlink():  # the studies' runs, which the studies find without it
            run.unlink()
    for folder in (root / "home").iterdir():
        if folder.name not in ("runs", "cache", "datasets", "sweeps", "comparisons"):
            shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
    for file in [*root.rglob("train.log"), *root.glob("home/comparisons/*/*.png")]:
        file.unlink()


def resumed_losses(root):
    losses = {}
    for path in sorted((root / "home/runs").iterdir()):
        metrics = workbench.resume(path, **{"steps": 6} if path.name == "finished" else {}).metrics()
        held = ("loss", "val_loss", "grad_norm", "reward", "trained_tokens")
        losses[path.name] = {name: values for name in held if (values := [m[name] for m in metrics if name in m])}
    return losses


def parameters(function):
    """Each as it is written in a signature, without its type or default."""
    signature = inspect.signature(function)
    bare = [
        item.replace(annotation=item.empty, default=item.empty if item.default is item.empty else 0)
        for item in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")[1:-1]


def members(thing, names):
    """A method's parameters, or None for any other attribute."""
    found = {name: getattr(thing, name) for name in sorted(names) if not name.startswith("_")}
    return {name: parameters(item) if inspect.ismethod(item) else None for name, item in found.items()}


def flags(parser, words=()):
    """For each command, the words that it needs, and each flag with a value that it takes."""
    found, needed, options = {}, [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= flags(command, (*words, name))
            if action.required:
                return found
        elif not action.option_strings:
            needed += ["name"]
        elif action.dest != "help":
            setting = getattr(action.type, "args", [None])[0]
            values = action.choices or (setting and setting.choices) or [next(filter(takes(action), ("16", "0.25")))]
            options |= dict.fromkeys(action.option_strings, [] if action.nargs == 0 else list(map(str, values)))
    return {" ".join(words): {"needs": needed, "flags": options}} | found


def takes(action):
    def check(value):
        try:
            (action.type or str)(value)
        except workbench.InputError:
            return False
        return True

    return check


def names(root):
    objects, commands = surface.public_objects(root), {}
    for name in cli.COMMANDS:
        cli._module(name).add_arguments(parser := argparse.ArgumentParser())
        commands |= flags(parser, (name,))
    engine = {*dir(Engine), *Engine.__annotations__}
    groups = {"TrainConfig": [workbench.TrainConfig], "evaluate": [EvalConfig], "Chat": [LoadSettings, ReplySettings]}
    return {
        "exports": {
            name: None if name in ("Failure", "Objective", "TrainConfig") else parameters(getattr(workbench, name))
            for name in workbench.__all__
        },
        "attributes": {
            name: members(item, engine if name == "Engine" else dir(item)) for name, item in objects.items()
        },
        "settings": {
            name: {field.name: field.default for group in listed for field in describe(group).values()}
            for name, listed in groups.items()
        },
        "commands": commands,
        "json": {
            name: sorted(surface.key_paths(surface.json_output(words)))
            for name, words in surface.json_commands(root).items()
        },
        "run folder": sorted(surface.run_folder_keys(objects["Run"])),
    }


def write_json(name, sections):
    """A line for each entry of each section."""
    lines = []
    for title, section in sections.items():
        if isinstance(section, dict):
            entries = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            lines.append(f'  "{title}": {{\n{entries}\n  }}')
        else:
            lines.append(f'  "{title}": {json.dumps(section)}')
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    assert not (Path(workbench.__file__).parent / "legacy.py").exists(), "this is not the first release"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / ("long" * 50)  # longer than any folder that it is unpacked in
        os.environ["WORKBENCH_HOME"] = str(root / "home")
        write_files(root)
        archive.pack(root)
        write_json("losses.json", resumed_losses(root))
        root = archive.unpack(Path(scratch).resolve() / "copy")
        os.environ["WORKBENCH_HOME"] = str(root / "home")
        write_json("names.json", names(root))
