"""TRL's `GRPOTrainer` with an `environment_factory`, and its `KTOTrainer`, in `benchmarks.agents`."""

from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import GRPOTrainer, KTOTrainer
from trl.trainer import grpo_trainer

from benchmarks import agent_workload
from benchmarks.agent_workload import CALL, TURNS, token_ids, words
from benchmarks.case import Case, Clock
from benchmarks.contenders import trl as peer
from benchmarks.contenders.timer import Timer
from benchmarks.contenders.trl import import_libraries as import_libraries
from workbench.data.examples import Example


def run(case: Case, steps: list[list[Example]], settings: dict[str, Any], clock: Clock) -> int | None:
    settings, examples = dict(settings), [example for step in steps for example in step]
    model = peer.load(case, settings.pop("dtype"), None)
    torch.backends.cuda.enable_cudnn_sdp(settings.pop("cudnn_attention", True))
    config = peer.trainer_config(case, model, settings)
    shared = {"processing_class": peer.numbers_tokenizer(model.config.vocab_size), "callbacks": [Timer(clock)]}
    if case.task == "kto":
        rows = [
            {"prompt": words(row.tokens[~row.trained]), "completion": words(row.tokens[row.trained]), "label": label}
            for row, label in agent_workload.labelled(examples)
        ]
        # The trainer shuffles its rows once. Given in the inverse order, they make the same steps as ours.
        order = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=config.seed)["row"]
        dataset = Dataset.from_list([rows[place] for place in np.argsort(order)])
        KTOTrainer(model, args=config, train_dataset=dataset, **shared).train()
    else:
        _grpo(case, model, config, examples, clock, shared).train()
    return torch.cuda.max_memory_allocated() if peer.DEVICE == "cuda" else None


def _grpo(case: Case, model: Any, config: Any, examples: list[Example], clock: Clock, shared: dict[str, Any]) -> Any:
    config.max_completion_length = agent_workload.after_prompt(case)
    config.max_tool_calling_iterations = TURNS - 1
    config.generation_kwargs["max_new_tokens"] = case.new_tokens

    # The template only joins the messages, and every reply is a call.
    tokenizer = shared["processing_class"]
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.response_template = {}
    grpo_trainer.supports_tool_calling = grpo_trainer.is_chat_template_prefix_preserving = lambda tokenizer: True
    grpo_trainer.parse_response = lambda *_, **__: {"role": "assistant", "content": "", "tool_calls": [CALL]}

    class OnNumbers(GRPOTrainer):
        def _get_tool_suffix_ids(self, tool_messages: list[dict[str, str]]) -> list[int]:
            return token_ids(tool_messages[0]["content"])

        def _generate_and_score_completions(self, inputs: Any) -> Any:
            rollouts = super()._generate_and_score_completions(inputs)
            sampled = rollouts["tool_mask"] * rollouts["completion_mask"]  # the first marks padding too
            held = rollouts["prompt_mask"].sum() + rollouts["completion_mask"].sum()
            agent_workload.check_step(case, examples[0], int(held), int(sampled.sum()))
            if peer.DEVICE == "cuda":  # no setting of the backward pass can bring its peak below this
                clock.notes.setdefault("peak_after_sampling", torch.cuda.max_memory_allocated())
            return rollouts

    dataset = Dataset.from_list([agent_workload.task(case, example) for example in examples])
    return OnNumbers(model, args=config, train_dataset=dataset, environment_factory=agent_workload.Looking, **shared)
