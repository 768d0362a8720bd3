"""What the tests of the server ask with."""

import anthropic

from tests.taught import TOOLS

WEATHER = TOOLS[0]["function"]
AS_RESPONSES = [{"type": "function", **WEATHER}]
AS_ANTHROPIC = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["hall", "attic"]}},
    "required": ["on", "room"],
    "additionalProperties": False,
}
LAMP = {"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}


def user(text):
    return {"role": "user", "content": text}


def chat(client, text="Hello", **options):
    return client.chat.completions.create(model="taught", messages=[user(text)], **options)


def for_anthropic(client):
    return anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key=client.api_key, max_retries=0)


def watch_prompts(model):
    """A list that gets the tokens of each prompt that reaches the engine."""
    prompts, sample = [], model.engine.sample

    def watched(given, *arguments):
        prompts.append(given[0].tokens.tolist())
        return sample(given, *arguments)

    model.engine.sample = watched
    return prompts
