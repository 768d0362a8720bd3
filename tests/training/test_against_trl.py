"""TRL's own trainers, given the same weights and the same batch, are the reference."""

import math
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.training.helpers import gradients_of_step, random_examples, relative_error
from workbench import Trainer
from workbench.data.rows import Row
from workbench.engines import load_engine
from workbench.training.batch import Batch


def peer(kind, config, tmp_path, rows, extra=None, **settings):
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32),
        args=getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), beta=config.beta, **common, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(config.model),
        peft_config=LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules="all-linear"),
        **extra or {},
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def copy_weights(engine, theirs):
    state = engine.state()
    weights = {name.removeprefix("weights/"): torch.tensor(state[name]) for name in state if "weights/" in name}
    assert not set_peft_model_state_dict(theirs.model, weights).unexpected_keys


def assert_same_step(ours, theirs, inputs, take_step):
    copy_weights(ours.engine, theirs)
    theirs.model.zero_grad()
    loss = theirs.compute_loss(theirs.model, inputs)
    loss.backward()
    trained = {name: weight for name, weight in theirs.model.named_parameters() if weight.requires_grad}
    gradients, metrics = gradients_of_step(ours, take_step)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert relative_error(gradients, {n.replace(".default", ""): p.grad.numpy() for n, p in trained.items()}) < 1e-4
    return metrics


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {}),
        (
            {"label_smoothing": 0.2, "sft_weight": 0.3, "pack_tokens": 100},
            {"label_smoothing": 0.2, "loss_type": ["robust", "sft"], "loss_weights": [1, 0.3]},
        ),
    ],
)
def test_dpo(config, tmp_path, engine_name, changes, settings):
    config, pairs = config.replace(objective="dpo", engine=engine_name, **changes), random_examples(4, sequences=2)
    ours = Trainer(config, load_engine(config), pairs)
    first = ours.train_step(random_examples(3, seed=1, sequences=2))
    if not changes:
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)

    theirs = peer("DPO", ours.config, tmp_path, [{"prompt": "a", "chosen": " b", "rejected": " c"}], **settings)
    rows = [
        {"prompt_ids": chosen.tokens[~chosen.trained].tolist(), "chosen_ids": chosen.tokens[chosen.trained].tolist()}
        | {"rejected_ids": rejected.tokens[rejected.trained].tolist()}
        for chosen, rejected in (pair.sequences for pair in pairs)
    ]
    metrics = assert_same_step(ours, theirs, theirs.data_collator(rows), lambda: ours.train_step(pairs))
    names = {"accuracy": "accuracies", "margin": "margins", "chosen_reward": "chosen", "rejected_reward": "rejected"}
    for name, in_trl in names.items():
        assert metrics[name] == pytest.approx(theirs._metrics["train"][f"rewards/{in_trl}"][-1], abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"desirable_weight": 1.5, "undesirable_weight": 0.7, "pack_tokens": 64}])
def test_kto(config, tmp_path, engine_name, changes):
    config, examples = config.replace(objective="kto", engine=engine_name, lr=3e-3, **changes), random_examples(5)
    labels = [True, False, True, True, False]
    data = SimpleNamespace(row=lambda example: Row({"label": labels[example.row]}, "a row"))
    ours = Trainer(config, load_engine(config), examples, data=data)
    assert ours.config.beta == 0.1
    for _ in range(2):  # which makes the replies likelier after any prompt, so that the KL term is above zero
        Trainer(config.replace(objective="sft"), ours.engine, examples).train_step(examples)

    settings = {name: value for name, value in changes.items() if name.endswith("weight")}
    theirs = peer("KTO", ours.config, tmp_path, [{"prompt": "a", "completion": " b", "label": True}] * 2, **settings)
    sequences = [example.sequences[0] for example in examples]
    replies = [sequence.tokens[sequence.trained].tolist() for sequence in sequences]
    rows = [
        {"prompt_ids": sequence.tokens[~sequence.trained].tolist(), "label": labels[row]}
        | {"completion_ids": replies[row], "KL_completion_ids": replies[row - 1]}  # as TRL pairs them in a batch
        for row, sequence in enumerate(sequences)
    ]
    metrics = assert_same_step(ours, theirs, theirs.data_collator(rows), lambda: ours.train_step(examples))
    assert metrics["kl"] > 1
    names = {"kl": "kl", "margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    for name, in_trl in names.items():
        assert metrics[name] == pytest.approx(theirs._metrics["train"][in_trl][-1], abs=1e-4)


REWARDS = """
def spaces(completion_ids, answer, **columns):
    # The replies to one prompt all tie.
    return [0.0 if wanted == "good " else float(sum(ids) % 7) for ids, wanted in zip(completion_ids, answer)]

def sometimes(completion_ids, **columns):
    return [None if ids[0] % 2 else 0.0 for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {}),
        (
            {"beta": 0.3, "updates": 2, "clip": 0.05, "truncated": "mask", "pack_tokens": 90},
            {"num_iterations": 2, "epsilon": 0.05, "mask_truncated_completions": True},
        ),
    ],
)
def test_grpo(config, tmp_path, engine_name, monkeypatch, changes, settings):
    (tmp_path / "rewards.py").write_text(REWARDS)
    functions = {}
    exec(REWARDS, functions)
    rewards = {"reward": [f"{tmp_path}/rewards.py:{name}" for name in ("spaces", "sometimes")], "reward_weight": [2, 1]}
    config = config.replace(objective="grpo", engine=engine_name, generations=4, max_new_tokens=8, val_fraction=0)
    ours = Trainer.load(config.replace(**rewards, **changes))
    prompts = [ours.train[index] for index in range(3)]
    stop_tokens = list(range(2, 60))  # enough that some replies end, and some are cut off
    monkeypatch.setitem(vars(ours.data.renderer), "stop_tokens", stop_tokens)
    ours.train_step(prompts)

    batch = ours.objective.prepare(Batch(ours.engine, prompts), 2)
    sequences = [rollout.sequences[0] for rollout in batch.examples]
    starts = [len(prompt.sequences[0]) for prompt in prompts for _ in range(4)]
    drawn = {
        "prompt_ids": [sequence.tokens[:start].tolist() for sequence, start in zip(sequences, starts, strict=True)],
        "completion_ids": [sequence.tokens[start:].tolist() for sequence, start in zip(sequences, starts, strict=True)],
        "logprobs": None,
    }
    rows = [ours.data.row(prompt).content for prompt in prompts for _ in range(4)]
    extra = {"reward_funcs": [functions["spaces"], functions["sometimes"]], "rollout_func": lambda *_: drawn}
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    settings = settings | {"num_generations": 4, "per_device_train_batch_size": 12, "reward_weights": [2, 1]}
    theirs = peer("GRPO", ours.config, tmp_path, rows, extra, **settings)
    theirs.eos_token_ids = stop_tokens
    copy_weights(ours.engine, theirs)
    inputs = theirs._generate_and_score_completions(rows)

    assert [rollout.advantage for rollout in batch.examples] == pytest.approx(inputs["advantages"].tolist(), abs=1e-5)
    updates = [
        assert_same_step(ours, theirs, inputs, lambda: ours._update(batch, 0.0)) for _ in range(ours.config.updates)
    ]
    assert updates[0]["grad_norm"] > 0 and 0 < updates[0]["truncated"] < 1
    assert updates[0]["equal_groups"] == pytest.approx(1 / 3)
    if changes:
        assert updates[1]["clipped"] > 0
        assert [update["kl"] for update in updates] == pytest.approx(theirs._metrics["train"]["kl"], rel=1e-3)
