"""GGUF exports in the real llama.cpp and Ollama, which are started on loopback."""

import json
import re
import subprocess

import gguf
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.export.conftest import CALL, QUESTIONS, REPLY, TOOL, chat, needs
from tests.families.layouts import as_published
from tests.tiny import SPECIAL, TAGS, VOCABULARY, WORDS, make_model, make_tokenizer, stock_template
from workbench.data.render import Renderer
from workbench.engines import load_for_inference
from workbench.engines.protocol import Sampling
from workbench.errors import Failure, InputError
from workbench.export.formats.gguf import vocabulary
from workbench.export.formats.gguf.modelfile import prompt_text, write_modelfile
from workbench.export.record import ExportConfig
from workbench.export.verification import verify
from workbench.export.verification.servers import OLLAMA_MODEL, llama_server, ollama_server
from workbench.export.writing import export

GGUF = ExportConfig(format="gguf")
OPTIONS = {"model": OLLAMA_MODEL, "stream": False, "options": {"temperature": 0, "num_thread": 1, "num_predict": 80}}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def llama_cpp_alone(monkeypatch):
    monkeypatch.setitem(verify._CONSUMERS, "gguf", ["llama.cpp"])


@pytest.fixture
def fluent(trained, tmp_path_factory):
    """A run that has learnt its rows by heart, on a model whose tool tags are special tokens."""
    folder = tmp_path_factory.getbasetemp() / "special-tags"
    if not folder.exists():
        tokenizer = json.loads((make_model(folder) / "tokenizer.json").read_text())
        tokenizer["added_tokens"] = [token | {"special": True} for token in tokenizer["added_tokens"]]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return trained(model=folder, tools=True, method="full", steps=50, lr=1e-2)


def assert_close(result, error=0.02):
    """llama.cpp holds keys and values in 16 bits, even for a model in 32."""
    assert result.checks and all(check.verified and check.error < error for check in result.checks), result.verdict


@needs("llama-server")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"template": None}),
        ("qwen2", {"method": "dora"}),
        ("qwen3", {"template": "qwen3"}),
        ("granite4", {}),
        ("qwen2", {"engine": "torch", "bits": 4}),
        *[("qwen2", {"rope_scaling": kind, "rope_factor": 4}) for kind in ("yarn", "linear", "ntk")],
    ],
)
def test_llama_cpp_computes_what_was_trained(trained, llama_cpp_alone, family, settings):
    assert_close(export(trained(family, **settings), GGUF))


@needs("llama-server")
@pytest.mark.parametrize("kind", ["llama3", "smollm", "sentencepiece"])
def test_tokenizers_and_positions_of_the_llama_family(trained, llama_cpp_alone, tmp_path, kind):
    changes = {"llama3": {"rope_parameters": LLAMA3_ROPE}, "sentencepiece": {"sliding_window": None}}.get(kind, {})
    model = make_model(tmp_path / "model", "mistral" if kind == "sentencepiece" else "llama", **changes)
    replace_tokenizer(model, kind)
    result = export(trained(model=model), GGUF)
    assert_close(result)
    renderer = Renderer.load(model)
    with llama_server(result.folder, 256) as server:
        for text in [WORDS, "It's 1234567 o'clock\n\n\tin  Tromsø 🙂 ", "<tool_call>{}</tool_call>"]:
            expected = renderer.tokenizer.encode(text, add_special_tokens=False).ids
            assert server.ask("/tokenize", content=text)["tokens"] == expected


def replace_tokenizer(folder, kind, special=SPECIAL):
    tokenizer, first = Tokenizer(models.BPE()), special
    alphabet, tokenizer.decoder = pre_tokenizers.ByteLevel.alphabet(), decoders.ByteLevel()
    if kind == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    elif kind == "llama3":
        pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    else:
        steps, alphabet = [pre_tokenizers.Metaspace(prepend_scheme="never")], []
        first = special + [f"<0x{byte:02X}>" for byte in range(256)]
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    options = {"special_tokens": first, "initial_alphabet": alphabet, "show_progress": False}
    texts = [*WORDS.splitlines(), "12345 " * 9]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCABULARY - 9, **options))
    tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    described = json.loads(tokenizer.to_str())
    described["added_tokens"] = described["added_tokens"][: len(special)]
    described["model"]["byte_fallback"] = kind == "sentencepiece"
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": special[0], "pad_token": special[0], "eos_token": special[2]}
    config = json.loads((folder / "tokenizer_config.json").read_text()) | named
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if kind != "smollm":  # which, like the real one, has a start token that its template leaves out
        (folder / "chat_template.jinja").write_text("{{- bos_token }}" + stock_template("qwen2_5"))


@needs("llama-server", "llama-quantize")
@pytest.mark.parametrize(
    ("precision", "stored"), [("auto", "BF16"), ("f16", "F16"), ("q8_0", "Q8_0"), ("q4_0", "Q4_0")]
)
def test_number_types(trained, llama_cpp_alone, precision, stored):
    result = export(trained(stored="bfloat16"), GGUF.replace(precision=precision))
    assert_close(result, error=0.6 if precision == "q4_0" else 0.05)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result.folder / "model.gguf").tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_norm.weight"]) == (stored, "F32")
    assert {path.name for path in result.folder.iterdir()} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "loss.png",
        "export.json",
    }


@needs("llama-server", "ollama")
def test_both_programs_give_the_same_tokens_and_reply_and_stop(fluent):
    result = export(fluent, GGUF)
    assert_close(result)
    assert "num_ctx 8192" in (result.folder / "Modelfile").read_text()  # though it was trained on 1024 at most
    renderer, question = Renderer.load(fluent.result()), chat(QUESTIONS[1])[:1]
    sampling = Sampling(max_tokens=40, stop_tokens=tuple(renderer.stop_tokens))
    ours = [one.token for one in load_for_inference(fluent.result()).sample([renderer.prompt(question)], sampling)]
    assert renderer.decode(ours) == REPLY + "<|im_end|>"
    with_tools = {"messages": [{"role": "user", "content": "Oslo?"}], "tools": [TOOL]}

    with llama_server(result.folder, 1024) as server:
        answer = server.ask("/v1/chat/completions", messages=question, temperature=0, max_tokens=40)
        assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == (REPLY, "stop")
        prompt = server.ask("/apply-template", **with_tools)["prompt"]
        assert server.ask("/tokenize", content=prompt)["tokens"] == renderer.prompt(**with_tools)
        assert server.ask("/completion", prompt=prompt, temperature=0, n_predict=80)["content"].startswith(
            "<tool_call>"
        )

    with ollama_server(result.folder) as server:
        answer = server.ask("/api/chat", messages=question, **OPTIONS)
        assert (answer["message"]["content"], answer["done_reason"]) == (REPLY, "stop")
        told = server.ask("/api/generate", prompt=question[0]["content"], **OPTIONS)["context"]
        assert told == renderer.prompt(question) + ours[:-1]
        (call,) = server.ask("/api/chat", **with_tools, **OPTIONS)["message"]["tool_calls"]
        assert {key: call["function"][key] for key in ("name", "arguments")} == CALL["function"]

        snippet = re.search(r"```sh\n(.*?)```", (result.folder / "README.md").read_text(), re.DOTALL)[1]
        printed = subprocess.run(
            snippet, shell=True, cwd=result.folder, env=server.environment, input="", capture_output=True, text=True
        )
        assert printed.stdout.strip() == REPLY


@needs("ollama")
def test_ollama_writes_conversations_as_training_did(trained, tmp_path):
    folder = export(trained(), GGUF.replace(verify=False)).folder
    code = {
        "type": "function",
        "function": {"name": "edit", "arguments": {"text": 'a<b && "é", \\u003c:\n', "where": [1, 2]}},
    }
    system, result = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Rain."}
    calling = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL, code]}
    thinking = {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "Hm.", "thinking": "Hm."}
    plain = [([*chat("Hi"), *chat("More")[:1]], None), ([system, *chat("Hi")[:1]], None)]
    agent = [([system, *chat("Hi")[:1], calling, result, result, *chat("More")[::-1], thinking, result], [TOOL, TOOL])]
    agent += [(chat("Hi")[:1], [TOOL])]
    with ollama_server(folder) as server:
        for name, conversations in {
            "qwen2_5": plain + agent,
            "qwen3": plain + agent,
            "phi3": plain + agent,  # through the fallback for tools
            "gemma3": plain + agent,
            "llama3_1": plain,
        }.items():
            renderer = Renderer.load(make_tokenizer(tmp_path / name, name))
            write_modelfile(renderer, folder, 4096)
            subprocess.run(["ollama", "create", OLLAMA_MODEL], cwd=folder, env=server.environment, check=True)
            for messages, tools in conversations:
                told = server.ask("/api/chat", messages=messages, tools=tools, _debug_render_only=True, **OPTIONS)
                assert told["_debug_info"]["rendered_template"] == prompt_text(renderer, messages, tools), name


def test_a_template_that_ollama_cannot_have_is_reported(tmp_path):
    (notice,) = write_modelfile(Renderer.load(make_tokenizer(tmp_path, "qwen3_6")), tmp_path, 4096)
    assert "tool calls can't be translated" in notice


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


@needs("llama-server")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_vl", {}),
        ("gemma3", {}),
        ("gemma4", {}),
        ("lfm2", {}),
        ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
        ("phi3", {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75}}),
        pytest.param("gemma4", MIXTURE, marks=pytest.mark.thorough, id="gemma4-experts"),
        pytest.param("gemma4_unified", {}, marks=pytest.mark.thorough),
        pytest.param("granite", {}, marks=pytest.mark.thorough),
    ],
)
def test_todays_families_as_they_are_published(trained, llama_cpp_alone, tmp_path, family, changes):
    model = as_published(tmp_path / "model", family, **changes)
    assert_close(export(trained(model=model, steps=2), GGUF))


@needs("ollama")
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3_5_vl", "lfm2", "smollm3", "phi3"])
def test_ollama_runs_todays_families(trained, monkeypatch, tmp_path, family):
    monkeypatch.setitem(verify._CONSUMERS, "gguf", ["Ollama"])
    changes = {"num_hidden_layers": 4, "no_rope_layer_interval": 4} if family == "smollm3" else {}
    model = as_published(tmp_path / "model", family, **changes)
    assert_close(export(trained(model=model), GGUF))


GEMMA_TOKENS = {"gemma3": ["<bos>", "<start_of_turn>", "<end_of_turn>"], "gemma4": ["<bos>", "<|turn>", "<turn|>"]}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@needs("llama-server", "ollama")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4", {}),
        pytest.param("gemma4", MIXTURE, marks=pytest.mark.thorough, id="gemma4-experts"),
        pytest.param("gemma3", GEMMA3, marks=pytest.mark.thorough, id="gemma3"),
    ],
)
def test_both_programs_run_gemma_with_its_own_template_and_kind_of_tokenizer(trained, tmp_path, family, changes):
    """With the published window, since Ollama's is one token too wide, which shows in a narrow one."""
    model = as_published(tmp_path / "model", family, sliding_window=512, final_logit_softcapping=30.0, **changes)
    replace_tokenizer(model, "sentencepiece", GEMMA_TOKENS[family])
    (model / "chat_template.jinja").write_text(stock_template(family))
    result = export(trained(model=model, steps=12), GGUF)
    assert_close(result)
    for text in (result.verdict, re.search("ollama run .*", (result.folder / "README.md").read_text())[0]):
        assert ("--think=false" in text) == (family == "gemma4")


@needs("ollama")
@pytest.mark.thorough
def test_it_is_noticed_when_ollama_splits_text_otherwise(trained, monkeypatch, tmp_path):
    monkeypatch.setitem(verify._CONSUMERS, "gguf", ["Ollama"])
    model = make_model(tmp_path / "model", "gemma4", "gemma4")
    replace_tokenizer(model, "sentencepiece", GEMMA_TOKENS["gemma4"])
    (model / "chat_template.jinja").write_text(stock_template("gemma4"))
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_merges", lambda *_: None)
    with pytest.raises(Failure, match="in Ollama a conversation gets other tokens"):
        export(trained(model=model, steps=1), GGUF)


def test_a_way_of_splitting_is_known_however_it_is_spelt():
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    def name(pattern, **model):
        return vocabulary._splitter({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}}, "model": model})

    respelt = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    assert [name(PRETOKENIZE_REGEX), name(respelt), name(respelt, ignore_merges=True)] == [
        "qwen35",
        "dbrx",
        "llama-bpe",
    ]
    assert name(r"\w+") is None
    assert all(name(pattern, ignore_merges=True) == known for known, pattern in vocabulary._PATTERNS.items())


def test_other_architectures_go_to_llama_cpps_converter_where_it_is_installed(trained, tmp_path, monkeypatch):
    """The stand-in writes what it was given. llama.cpp's packages don't hold the converter."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"starcoder2 only by llama.cpp's converter.*convert_hf_to_gguf"):
        export(trained("starcoder2"), GGUF)
    (script := tmp_path / "convert_hf_to_gguf.py").write_text(
        "import json, os, sys\njson.dump([os.listdir(sys.argv[1]), sys.argv[4:6]], open(sys.argv[3], 'w'))"
    )
    script.chmod(0o755)
    result = export(trained("starcoder2"), ExportConfig(format="gguf", precision="q8_0", verify=False))
    files, options = json.loads((result.folder / "model.gguf").read_text())
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(files) and options == ["--outtype", "q8_0"]
