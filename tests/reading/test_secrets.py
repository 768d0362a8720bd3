import socket
from pathlib import Path

import pytest

from benchmarks import redaction
from tests.reading.helpers import Read, assistant, call, user
from workbench.data.quality import secrets


def noise(length):
    """Made up here, so that this file holds nothing that looks like a key."""
    return ("q7Xb2LmZ9rTk4VwN" * 20)[:length]


KEYS = [
    "AKIA" + noise(16).upper(),
    "ghp_" + noise(36),
    "github_pat_" + noise(70),
    "glpat-" + noise(20),
    "hf_" + noise(34),
    "sk-ant-api03-" + noise(40) + "-_" + noise(50),
    "sk-proj-" + noise(74) + "T3BlbkFJ" + noise(74),
    "sk-or-v1-" + noise(64),
    "sk_live_" + noise(99),
    "AIza" + noise(35),
    "xoxb-" + "1234567890-" * 2 + noise(24),
    "eyJ" + noise(30) + ".eyJ" + noise(40) + "." + noise(43),
    "-----BEGIN RSA " + "PRIVATE KEY-----\n" + (noise(64) + "\n") * 3 + "-----END RSA PRIVATE KEY-----",
    "-----BEGIN " + "PRIVATE KEY-----\n" + noise(64) + "\n" + noise(20),
]


@pytest.mark.parametrize("key", KEYS, ids=lambda key: key[:10])
def test_a_key_is_redacted_whole_without_the_network(key, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *address: pytest.fail("the network was used"))
    for around in ("{}", "İ😀 Use {}. Thanks", 'KEY="{}"\n', '{{"out": "a\\n{}\\nb"}}'):
        assert secrets.redact(around.format(key)) == around.format("[REDACTED]")


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Write to ada.l+x@mail.lovelace.org.", "Write to user@example.com."),
        ("cd /Users/ada/src; ls /home/ada", "cd /Users/user/src; ls /home/user"),
        (r"C:\Users\Ada\x and C:\\Users\\Ada", r"C:\Users\user\x and C:\\Users\\user"),
        ("projects/-Users-ada-src-shop/", "projects/-Users-user-src-shop/"),
        ("postgres://app:s3cr3t!@db.lovelace.org/x", "postgres://app:[REDACTED]@db.lovelace.org/x"),
        ("DB_PASSWORD=hunter2hunter2\n", "DB_PASSWORD=[REDACTED]\n"),
        ('{"password": "correcthorse"}', '{"password": "[REDACTED]"}'),
        (f"aws_secret_access_key = {noise(19)}/{noise(20)}", "aws_secret_access_key = [REDACTED]"),
        (f"Authorization: Bearer {noise(40)}", "Authorization: Bearer [REDACTED]"),
    ],
)
def test_personal_details_and_passwords(text, redacted):
    assert secrets.redact(text) == redacted
    assert secrets.find(redacted) == []


@pytest.mark.parametrize(
    "text",
    [
        "commit 83378aa0c1f54b6e9d2a7c3b5e8f1a2d4c6b8e0f, id 4293a326-81ca-4327-b450-85275e1ca645",
        "git@github.com:a/b.git react@18.2.0 logo@2x.png @scope/name x@self.w1.T",
        'api_key = os.environ["API_KEY_2"]; token = self.tokens2.next; password = "$PASSWORD1"; max_token: 12345678',
        "https://lovelace.org/home/about and task-queue-worker-2-retry-handler",
        "sha512-" + noise(30) + "AKIA" + noise(40).upper(),
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert secrets.find(text) == []


def test_a_row_is_searched_everywhere_and_keeps_its_shape():
    def row(key, address, password):
        reply = assistant(
            "", reasoning_content=address, tool_calls=[call("login", "call_1", password=password, n=[1, key])]
        )
        return {"messages": [user(key), reply]}

    given = row(KEYS[1], "ada@lovelace.org", "hunter2hunter2")
    assert secrets.kinds(given) == {"GitHub Token": 2, secrets.EMAIL: 1, secrets.PASSWORD: 1}
    assert secrets.redact(given) == row("[REDACTED]", "user@example.com", "[REDACTED]")
    assert given["messages"][0]["content"] == KEYS[1]


def test_the_labelled_set_keeps_its_documented_recall_and_false_alarms():
    scores = {name: redaction.score(snippets) for name, snippets in redaction.parts().items()}
    found = {name: (score.secrets, len(score.missed), len(score.false_alarms)) for name, score in scores.items()}
    assert found == {"first": (41, 1, 0), "second": (34, 2, 0)}


def test_nothing_of_an_env_file_or_its_account_stays():
    (row,) = Read(Path(__file__).parent / "cases" / "data" / "env_secrets.jsonl").good
    lines = secrets.redact(row)["messages"][0]["content"].split("\n")
    assert all(line.endswith(("=[REDACTED]", " [REDACTED]")) for line in lines[:9])
    assert lines[9:] == [
        "mysql -u root -p[REDACTED] shop",
        "/home/user/shop/.env",
        "drwxr-xr-x 3 user user 96 Nov 21 .",
        "C:\\Users\\user\\shop",
        "-Users-user-shop",
    ]


def test_an_account_that_is_named_for_its_agent_leaves_the_agents_name_alone():
    assert secrets.redact("You are Codex. See /home/codex/.codex") == "You are Codex. See /home/user/.codex"
