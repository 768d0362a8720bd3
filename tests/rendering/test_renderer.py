import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from tests.rendering.helpers import STOCK, TOOLS, call, encode, renderer_for, reply, result, system, trained_texts, user
from tests.tiny import WORDS, make_tokenizer
from workbench.data.render import Refusal, Renderer
from workbench.errors import InputError
from workbench.models import model_folder
from workbench.replies.parsing import parse_reply

TALK = [
    system("Be brief."),
    user("Is 12345 odd? é 日本 🙂"),
    reply("Yes,  it is.\n\n  Quite."),
    user("And 6?"),
    reply("No"),
]
QWEN = renderer_for("qwen2_5")


def sentencepiece_model(folder, template, legacy):
    """Like Llama 2 and Mistral: a start token, and a space that is put before the text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    letters = [chr(code) for code in range(10, 127)]
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=letters, show_progress=False
    )
    tokenizer.train_from_iterator([WORDS], trainer)
    if legacy:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tags = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
    tokenizer.add_special_tokens([AddedToken(tag, rstrip=True, normalized=False) for tag in tags])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": STOCK.get(template)}))
    return folder


def test_all_stock_templates_are_tested():
    assert len(STOCK) >= 108


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_give_the_ids_that_transformers_gives(name, tmp_path):
    try:
        folder = model_folder(name, weights=False)
    except InputError:
        pytest.skip(f"{name} can't be fetched")
    theirs = AutoTokenizer.from_pretrained(folder)
    Renderer.load(folder).save(tmp_path)
    for renderer in (Renderer.load(folder), Renderer.load(tmp_path)):  # from the kept tokenizer, and from a saved one
        wanted = theirs.apply_chat_template(TALK, chat_template=theirs.chat_template or renderer.template)["input_ids"]
        assert encode(renderer, TALK)[0].tokens.tolist() == wanted
        typed = renderer.prompt([user("<|endoftext|>")])
        assert theirs.convert_tokens_to_ids("<|endoftext|>") not in typed[1:] and "<|endoftext|>" in renderer.decode(
            typed
        )
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(TALK)["input_ids"] == wanted


def test_a_familys_adjustments_to_its_tokenizer_are_kept(tmp_path):
    folder = make_tokenizer(tmp_path)
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}')
    text = "cafe\u0301"  # Qwen's class composes accents, which this tokenizer.json doesn't
    wanted = AutoTokenizer.from_pretrained(folder).encode(text)
    assert wanted != Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    for _ in ("built", "kept"):
        assert Renderer.load(folder).encoder.tokens(text).tolist() == wanted


def test_a_model_that_was_loaded_before_needs_no_framework(model):
    Renderer.load(model)
    code = (
        "import sys, workbench.cli.data as data, workbench.data.render as render; render.Renderer.load(sys.argv[1]); "
    )
    code += "print({'torch', 'transformers', 'mlx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, model], text=True).strip() == "set()"


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("template", ["mistral", "phi3"])
def test_tokenizers_that_add_a_space_or_strip_one_give_the_same_ids_and_one_start_token(tmp_path, template, legacy):
    folder = sentencepiece_model(tmp_path, template, legacy)
    messages = [user("What is the answer?"), reply("The weather is good"), user("time of day"), reply("nothing")]
    (sequence,) = encode(Renderer.load(folder), messages)
    assert sequence.tokens.tolist() == AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    assert sequence.tokens.tolist().count(1) == (template != "phi3")


def test_a_text_has_exactly_one_start_and_one_end_token(tmp_path):
    renderer = Renderer.load(sentencepiece_model(tmp_path, None, legacy=False))
    for text in ("The weather", "<s>The weather</s>"):
        assert renderer.document(text).tolist() == [*renderer.tokenizer.encode("The weather").ids, 2]


def test_a_text_of_several_blocks_is_tokenized_as_a_whole(model):
    renderer, text = Renderer.load(model), "The weather in that city is good.\n" * 7000
    assert renderer.document(text).tolist() == [*renderer.tokenizer.encode(text).ids, 2]


def test_a_reply_starts_a_token_even_where_it_would_merge_with_its_prompt(model, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    renderer = Renderer.load(model, tmp_path / "t.jinja")
    messages = [user("Hi"), reply("the weather"), user("And?"), reply("is good")]
    sequences = encode(renderer, messages)
    assert [one.tokens[~one.trained].tolist() for one in sequences] == [
        renderer.prompt(messages[:end]) for end in (1, 3)
    ]
    assert trained_texts(renderer, sequences) == ["the weather<|im_end|>", "is good<|im_end|>"]


@given(
    st.lists(
        st.text(st.sampled_from([*"a <|>\n", "é"])) | st.sampled_from(["<|im_end|>", "<|im_start|>assistant\n"]),
        min_size=4,
        max_size=4,
    )
)
def test_any_text_is_kept_and_only_replies_are_trained(texts):
    sequences = encode(QWEN, [user(texts[0]), reply(texts[1]), user(texts[2]), reply(texts[3])])
    assert trained_texts(QWEN, sequences) == [texts[1] + "<|im_end|>", texts[3] + "<|im_end|>"]
    assert sequences[0].tokens.tolist().count(QWEN.stop_tokens[0]) == 5


def test_the_end_token_is_trained_when_it_also_pads(tmp_path):
    folder = make_tokenizer(tmp_path)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    padding = Tokenizer.from_file(str(folder / "tokenizer.json"))
    padding.enable_padding(pad_id=2, pad_token="<|im_end|>", length=300)
    padding.enable_truncation(3)
    padding.save(str(folder / "tokenizer.json"))
    renderer = Renderer.load(folder)
    assert trained_texts(renderer, encode(renderer, [user("Hi"), reply("Hello there")])) == ["Hello there<|im_end|>"]


def test_a_base_model_ends_replies_with_the_token_that_it_already_knows(tmp_path):
    folder = make_tokenizer(tmp_path, template=None)
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}'
    )
    renderer = Renderer.load(folder)
    assert trained_texts(renderer, encode(renderer, [user("Hi"), reply("Hello")])) == ["Hello<|endoftext|>"]
    assert renderer.stop_tokens == [0] and "no chat template" in renderer.notices[0]

    (folder / "chat_template.jinja").write_text(STOCK["qwen2_5_base"])
    assert "--chat-template plain" in Renderer.load(folder).notices[0]
    assert Renderer.load(folder).stop_tokens == [2, 0] and not Renderer.load(folder, "plain").notices


def test_a_rewriting_template_gives_a_branch_for_each_reply():
    renderer = renderer_for("qwen3")
    first, second = encode(renderer, [user("A"), reply("B", reasoning_content="HMM"), user("C"), reply("D")])
    assert trained_texts(renderer, [first]) == ["<think>\nHMM\n</think>\n\nB<|im_end|>"]
    assert "HMM" not in renderer.decode(second.tokens) and len(trained_texts(renderer, [second])) == 1


def test_a_reply_that_only_speaks_of_think_tags_is_not_cut_at_them():
    renderer = renderer_for("deepseekv3_v3")
    (text,) = trained_texts(renderer, encode(renderer, [user("A"), reply("Close it with </think> always")]))
    assert text.startswith("Close it with </think> always")


def test_the_tool_fallback_is_saved_and_read_back_by_chat_and_by_transformers(tmp_path):
    trained = Renderer.load(make_tokenizer(tmp_path / "model", "smollm2"))
    trained.save(tmp_path / "adapter")
    messages = [user("Weather?"), call("Oslo", "Lima", text="Looking."), result("cold"), result("warm")]
    wanted = trained.prompt(messages, TOOLS)
    assert Renderer.load(tmp_path / "adapter").prompt(messages, TOOLS) == wanted
    assert Renderer.load(tmp_path / "adapter").template == trained.template
    theirs = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"] == wanted
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "adapter").iterdir())

    (text,) = trained_texts(trained, encode(trained, messages, TOOLS))
    calls = parse_reply(text.removesuffix("<|im_end|>"), TOOLS)["tool_calls"]
    assert [one["function"] for one in calls] == [one["function"] for one in messages[1]["tool_calls"]]


@pytest.mark.parametrize(
    ("source", "trained"),
    [
        ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\n", "{}<|im_end|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", " {}</s>"),
    ],
)
def test_a_template_without_a_generation_prompt_or_an_end_token_gets_them(source, trained):
    renderer, messages = renderer_for(source), [user("A"), reply("B"), user("C"), reply("D")]
    sequences = encode(renderer, messages)
    assert trained_texts(renderer, sequences) == [trained.format("B"), trained.format("D")]
    assert sequences[0].tokens[: sequences[0].trained.argmax()].tolist() == renderer.prompt(messages[:1])


def test_a_template_edited_in_a_saved_folder_is_used(model, tmp_path):
    Renderer.load(model).save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(STOCK["phi4"])
    assert Renderer.load(tmp_path).template.endswith(STOCK["phi4"])


def test_null_content_beside_calls_writes_nothing():
    assert "None" not in QWEN.decode(encode(QWEN, [user("A"), call("Oslo", text=None)], TOOLS)[0].tokens)


def test_what_a_template_needs_changed_is_reported():
    _, changes = renderer_for("gemma3").lay_out([user("A"), user("B"), reply("C"), system("D"), reply("E")])
    assert changes == {"user messages in a row were joined", "a later system message became a user message"}
    _, changes = renderer_for("llama3_1").lay_out([user("A"), call("Oslo", text="Looking.")], TOOLS)
    assert changes == {"the template drops the text beside a tool call"}
    with pytest.raises(Refusal, match="alternate"):
        renderer_for("gemma3").lay_out([user("A"), reply("B"), reply("C")])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for %}", "line 1"),
        ("Nothing of the messages", "leaves out"),
        ("{{ raise_exception('Only for images') }}", "Only for images"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=range) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_work_is_refused_with_its_cause(model, tmp_path, source, cause):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(InputError, match=cause):
        Renderer.load(model, tmp_path / "t.jinja")


def test_a_missing_template_or_tokenizer_is_named(model, tmp_path):
    with pytest.raises(InputError, match=r"absent\.jinja: can't be read"):
        Renderer.load(model, "absent.jinja")
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(InputError, match="tokenizer"):
        Renderer.load(tmp_path)
