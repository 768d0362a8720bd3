"""Parameters of OpenAI, Anthropic, vLLM, llama.cpp and mlx-lm that a protocol here may leave unread."""

from typing import Any


def _neutral(names: str, *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


# These would change the reply, so they are refused, except at the values with which they don't.
REFUSED: dict[str, tuple[Any, ...]] = {
    # What one of our protocols honors and another doesn't read.
    **_neutral(
        "max_tokens max_completion_tokens max_output_tokens reasoning_effort reasoning thinking enable_thinking"
    ),
    **_neutral("response_format output_config output_format tool_choice function_call"),
    **_neutral("stop stop_sequences tools functions", []),
    **_neutral("system instructions suffix", ""),
    **_neutral("logit_bias chat_template_kwargs", {}),
    **_neutral("echo logprobs top_logprobs", False),
    # OpenAI and Anthropic.
    **_neutral("n best_of", 1),
    **_neutral("moderation compaction resumption thread"),
    # vLLM.
    **_neutral("length_penalty", 1),
    **_neutral("min_tokens", 0),
    **_neutral("ignore_eos use_beam_search continue_final_message include_stop_str_in_output", False),
    **_neutral("add_special_tokens return_token_ids return_tokens_as_token_ids", False),
    **_neutral("add_generation_prompt skip_special_tokens include_reasoning", True),
    **_neutral("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern structured_outputs"),
    **_neutral("structural_tag chat_template truncate_prompt_tokens prompt_embeds prompt_logprobs"),
    **_neutral("thinking_token_budget repetition_detection"),
    **_neutral("stop_token_ids bad_words allowed_token_ids documents logits_processors", []),
    **_neutral("mm_processor_kwargs vllm_xargs", {}),
    # llama.cpp. Settings such as `dry_base` do nothing while their sampler is off, so they are accepted below.
    **_neutral("typical_p typ_p tfs_z repeat_penalty n_cmpl", 1),
    **_neutral("top_a mirostat xtc_probability dry_multiplier dynatemp_range min_keep n_indent n_probs", 0),
    **_neutral("n_predict reasoning_budget adaptive_target", -1),
    **_neutral("top_n_sigma t_max_predict_ms", -1, 0),
    **_neutral("thinking_forced_open post_sampling_probs", False),
    **_neutral("parse_tool_calls", True),
    **_neutral("reasoning_format", "auto", "deepseek"),
    **_neutral("grammar", ""),
    **_neutral("json_schema samplers repeat_last_n"),
    **_neutral("lora", []),
    # mlx-lm.
    **_neutral("adapters role_mapping repetition_context_size presence_context_size frequency_context_size"),
}

# These change nothing in a reply.
_ACCEPTED = """user store metadata cache_control service_tier safety_identifier client_metadata stream_options
prompt_cache_key prompt_cache_retention prompt_cache_options access_programs background_options storage_routing
prediction diagnostics inference_geo speed user_profile_id workspace_id
cache_salt priority request_id cache_prompt id_slot timings_per_token draft_model num_draft_tokens
mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent dry_base dry_allowed_length dry_penalty_last_n
dry_sequence_breakers"""
ACCEPTED = frozenset(_ACCEPTED.split())
