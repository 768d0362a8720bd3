"""Uses the public surface as a program written against the first release would. It runs on that release and on this."""

import contextlib
import io
import json

import workbench
from workbench.cli import main


def public_objects(root):
    """One of each object that the Python API hands to a script, by a name for the tests' messages."""
    objects = {}

    class Watching(workbench.Objective):
        figures = ("sequences",)

        def term(self, example, logprobs, batch):
            term = workbench.Term(-sum(map(sum, logprobs)), [1.0] * len(logprobs), figures={"sequences": 1.0})
            objects.update(Batch=batch, Term=term, Example=example, TokenSequence=example.sequences[0])
            return term

    def keep_trainer(trainer, metrics):
        assert metrics["sequences"] == 2
        objects.update(Trainer=trainer, Objective=trainer.objective, Engine=trainer.engine)

    settings = {"model": root / "models/qwen2", "data": root / "data/chats.jsonl", "steps": 1, "batch_size": 2}
    run = workbench.train(**settings, dtype="float32", rank=2, objective=Watching(), callbacks=[keep_trainer])
    chat = workbench.Chat(run, max_tokens=2)
    chat.ask("What is 3?", pictures=())
    evaluation = workbench.evaluate(run, data=root / "data/chats.jsonl", limit=2, max_tokens=2)
    images = workbench.Run.find("images-torch").config
    return objects | {
        "Run": run,
        "Status": run.status(),
        "Checkpoint": run.checkpoints()[0],
        "TrainConfig": run.config,
        "Chat": chat,
        "Reply": chat.last_reply,
        "ReplySettings": chat.settings,
        "Evaluation": evaluation,
        "Figure": evaluation.figures["loss"],
        "Pair": evaluation.pairs[0],
        "Outcome": evaluation.pairs[0].tuned,
        "InputError": workbench.InputError("where", "what", "fix"),
        "Picture": workbench.Trainer.load(images).train[0].sequences[0].pictures[0],
    }


def json_commands(root):
    """A command line for each kind of `--json` output that is quick to get."""
    model, chats = ["--model", root / "models/qwen2"], root / "data/chats.jsonl"
    train = ["train", *model, "--data", chats, "--steps", 1, "--rank", 2, "--dtype", "float32"]
    return {
        "data inspect": ["data", "inspect", chats, *model],
        "data inspect, images": ["data", "inspect", root / "data/images.jsonl", "--model", root / "models/idefics3"],
        "data inspect, logs": ["data", "inspect", root / "data/logs", *model],
        "data show": ["data", "show", chats, *model],
        "data list": ["data", "list"],
        "train": train,
        "train --dry-run": [*train, "--dry-run"],
        "resume": ["resume", "dpo-torch"],
        "reward": ["reward", *model, "--data", root / "data/prompts.jsonl", "--reward", "exact_match"],
        "runs": ["runs"],
        "sweep": ["sweep", "search"],
        "compare": ["compare", "grid"],
        "eval": ["eval", "finished", "--limit", 2, "--max-tokens", 2],
        "export": ["export", "finished", "--format", "peft"],
        "push --preview": ["push", root / "export", "--preview"],
        "doctor": ["doctor", "--engine", "torch"],
    }


def json_output(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(printed.getvalue())


def run_folder_keys(run):
    """The keys of the files that scripts read."""
    files = {name: json.loads((run.path / name).read_text()) for name in ("config.json", "status.json")}
    return key_paths(files | {"metrics.jsonl": run.metrics()})


def key_paths(value, prefix=""):
    """Such as "/checks/name", for a key at any depth. The items of a list count as one."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, item in value.items() for path in (f"{prefix}/{key}", *key_paths(item, f"{prefix}/{key}"))}
