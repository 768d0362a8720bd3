"""`serve --record` keeps conversations as a dataset."""

from tests.inference.clients import SWITCH, chat, user
from tests.taught import TOOLS
from workbench.config.source import SourceConfig
from workbench.data.sources import read_rows


def test_a_recording_keeps_each_conversation_once_and_no_secret(start, workbench_home):
    client, _ = start(key="sesame-key", record="seen")
    messages = [user("Weather?")]
    asking = client.chat.completions.create(model="taught", messages=messages, tools=TOOLS).choices[0].message
    messages += [asking, {"role": "tool", "tool_call_id": asking.tool_calls[0].id, "content": "rain"}]
    chat(client)
    client.chat.completions.create(model="taught", messages=messages, tools=TOOLS)
    chat(client, max_tokens=2)
    earlier = [user("My key is hf_" + "aB3dE6" * 6), {"role": "assistant", "content": "Not written here."}]
    as_json = {"format": {"type": "json_schema", "name": "switch", "schema": SWITCH}}
    client.responses.create(model="taught", input=[*earlier, user("Hello")], text=as_json)

    rows = sorted(
        (row.content["messages"] for row in read_rows("seen", SourceConfig())), key=lambda row: row[0]["content"]
    )
    assert [[(message["role"][0], message.get("weight")) for message in row] for row in rows] == [
        [("u", None), ("a", None)],
        [("u", None), ("a", 0), ("u", None), ("a", None)],
        [("u", None), ("a", None), ("t", None), ("a", None)],
    ]
    assert (rows[1][0]["content"], rows[2][-1]["content"]) == ("My key is [REDACTED]", "It rains.")
    assert not any(b"sesame" in file.read_bytes() for file in (workbench_home / "datasets").rglob("*.json*"))
