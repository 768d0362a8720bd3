import hashlib
import importlib.util
import itertools
import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from workbench.data.render import Renderer
from workbench.data.render.vocabulary import Vocabulary

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
STOCK = {file.stem: file.read_text() for file in sorted(_FOLDER.glob("*.jinja")) if "_training" not in file.name}
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "FORECASTS", "parameters": PARAMETERS}}]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*cities, text="", **more):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return reply(text, tool_calls=calls, **more)


def result(text):
    return {"role": "tool", "content": text}


def renderer_for(template, **options):
    """With a byte tokenizer in which the template's tags are control tokens, as they are in its real model."""
    source = STOCK.get(template, template)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tags = re.findall(r"<[|\uff5c/]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]", source)
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in sorted({*tags, *NAMED.values()})])
    return Renderer(Vocabulary(tokenizer, NAMED, (tokenizer.token_to_id("</s>"),), source, "test"), source, **options)


def encode(renderer, messages, tools=None):
    return renderer.encoder.encode(renderer.lay_out(messages, tools)[0])


def spans(sequence):
    """The start and end of each stretch of trained tokens."""
    start = 0
    for trained, run in itertools.groupby(sequence.trained):
        end = start + len(list(run))
        if trained:
            yield start, end
        start = end


def trained_texts(renderer, sequences):
    return [renderer.decode(one.tokens[start:end]) for one in sequences for start, end in spans(one)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def unlike(number):
    """Text that is not a near duplicate of that for any other number."""
    return hashlib.sha256(str(number).encode()).hexdigest()


def questions(count, start=0):
    return [chat(user(unlike(number)), reply(unlike(-number - 1))) for number in range(start, start + count)]
