"""The tokenizer, chat template and stop tokens of training, in GGUF's terms."""

import json
import re
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers

from workbench.data.render import Renderer
from workbench.errors import InputError
from workbench.export.tuned import Tuned
from workbench.storage import read_json_object

CONVERT_ELSEWHERE = "Export with --format merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{_CAPITALS}*{_SMALL}+", f"{_CAPITALS}+{_SMALL}*")
)
# llama.cpp has its ways of splitting text built in, each under a name.
_PATTERNS = {
    "qwen2": rf"{_CONTRACTIONS}|\p{{N}}|{_REST}",
    "qwen35": rf"{_CONTRACTIONS}|\p{{N}}|{_REST}".replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\p{M}\s"),
    "llama-bpe": rf"{_CONTRACTIONS}|\p{{N}}{{1,3}}|{_REST}",
    "gpt-4o": rf"{_BY_CASE}|\p{{N}}{{1,3}}|{_REST}".replace(r"+[\r\n]*", r"+[\r\n/]*"),
}
_STEPS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
# Publishers spell the same pattern in many ways, so a pattern is known by what it makes of this.
_PROBE = (
    "It's I'LL camelCase HTTPServer 1234567 ٣٤٥ cafe\u0301s नमस्ते 日本語のテキスト a_b!?\n//x.\r\n\n  y \t z  \n 🙂 $1  "
)
_QUESTION = [{"role": "user", "content": "a"}]
# llama.cpp and Ollama leave control tokens out of a reply, but whoever reads the reply needs these.
_VISIBLE = re.compile(r'tool|think|function|python_tag|channel|<\|"\|>', re.IGNORECASE)


def add_vocabulary(writer: gguf.GGUFWriter, tuned: Tuned, size: int) -> None:
    renderer, tokenizer = tuned.renderer, tuned.renderer.tokenizer
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    splitter = _splitter(description)
    if model["type"] != "BPE" or not (splitter or model.get("byte_fallback")):
        raise InputError("--format", "this model's kind of tokenizer can't be written to GGUF", CONVERT_ELSEWHERE)

    # The embedding often has more rows than the tokenizer has tokens.
    tokens, types = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = not splitter and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[index], types[index] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in description["added_tokens"]:
        index, text = added["id"], added["content"]
        hidden = index in renderer.stop_tokens or (added["special"] and not _VISIBLE.search(text))
        if index < size:
            tokens[index], types[index] = text, gguf.TokenType.CONTROL if hidden else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    starts, merges = bool(added_start(renderer)), [" ".join(pair) for pair in model["merges"]]
    if splitter:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges(merges)
    elif tuned.family.gguf_architecture == "gemma4":
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges(merges)  # Ollama goes by these alone
        writer.add_add_space_prefix(False)
        starts = False  # llama.cpp adds the start token whatever the file says, and Ollama would add a second one
    else:
        # SentencePiece joins the pair whose result scores highest, so an earlier merge gets a higher score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(model["merges"]))) for text in tokens])
        writer.add_add_space_prefix(tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))

    # The template gets its bos_token and eos_token from these.
    named = read_json_object(tuned.folder / "tokenizer_config.json")
    stops = sorted(renderer.stop_tokens, key=lambda index: tokens[index] != named.get("eos_token"))
    for add, index in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(index)
    if "bos_token" in named:
        writer.add_bos_token_id(tokenizer.token_to_id(named["bos_token"]))
    writer.add_add_bos_token(starts)
    writer.add_add_eos_token(False)
    # For a tokenizer without a start token, llama.cpp would make one up.
    opening = "" if "bos_token" in named else "{%- set bos_token = '' -%}"
    if must_not_think(renderer):  # llama.cpp asks every template to think
        opening += "{%- set enable_thinking = false -%}"
    writer.add_chat_template(opening + renderer.template)


def added_start(renderer: Renderer) -> str:
    """The token that llama.cpp is told to put before every prompt, so that a template must leave it out; or ""."""
    first = renderer.prompt(_QUESTION)[:1]
    return renderer.decode(first) if first == list(renderer.document_start) else ""


def must_not_think(renderer: Renderer) -> bool:
    """Whether a request to think would give another prompt than training had."""
    return renderer.variant("auto", {"enable_thinking": True}).prompt(_QUESTION) != renderer.prompt(_QUESTION)


def model_name(tuned: Tuned) -> str:
    """The run's. llama.cpp strips the spaces after special tokens if the name says Phi-3, whose tokenizer does so."""
    added = tuned.renderer.tokenizer.get_added_tokens_decoder().values()
    name = re.sub(r"(?i)(phi)-?3", r"\1_3", tuned.run.name)
    return f"{name} (phi3)" if any(token.rstrip and token.content == "</s>" for token in added) else name


def _splitter(description: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way in which this tokenizer splits text before it merges."""
    steps = _splitting_steps(description["pre_tokenizer"])
    if len(steps) != 1 or not steps[0] or steps in _STEPS:
        return _STEPS.get(steps)

    def split(pattern: str) -> list[Any]:
        return pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str(_PROBE)

    name = next((name for name, pattern in _PATTERNS.items() if split(pattern) == split(steps[0])), None)
    # Under Llama's name, a word that is in the vocabulary skips the merges.
    return "dbrx" if name == "llama-bpe" and not description["model"].get("ignore_merges") else name


def _splitting_steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    if not step or (step["type"] == "ByteLevel" and not step["use_regex"]):
        return ()
    if step["type"] == "Sequence":
        return tuple(name for inner in step["pretokenizers"] for name in _splitting_steps(inner))
    return (step["pattern"].get("Regex"),) if step["type"] == "Split" else (step["type"],)
