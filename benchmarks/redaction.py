"""Recall and false alarms of redaction, on the model-labelled snippets in `redaction_set.txt`.

python -m benchmarks.redaction
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from workbench.data.quality import secrets

_LABELLED = re.compile("⟦(.*?)⟧")


@dataclass
class Score:
    secrets: int = 0
    clean_lines: int = 0
    missed: list[str] = field(default_factory=list)  # lines, once for each secret that is left whole or in part
    false_alarms: list[str] = field(default_factory=list)  # lines in which other text was changed


def parts() -> dict[str, list[str]]:
    """The snippets of each part of the set."""
    pieces = re.split(r"(?m)^=== (.*)\n", Path(__file__).with_name("redaction_set.txt").read_text(encoding="utf-8"))[1:]
    return {name: text.rstrip("\n").split("\n---\n") for name, text in zip(pieces[::2], pieces[1::2], strict=True)}


def score(snippets: list[str]) -> Score:
    """A secret counts as found only if a stand-in takes the place of all of it, and of nothing else."""
    total = Score()
    for snippet in snippets:
        redacted = secrets.redact(_LABELLED.sub(r"\1", snippet))
        for line, result in zip(snippet.split("\n"), redacted.split("\n"), strict=True):
            around, labelled = _LABELLED.split(line)[::2], _LABELLED.findall(line)
            total.secrets += len(labelled)
            if not labelled:
                total.clean_lines += 1
            if not (kept := re.fullmatch("(.*)".join(map(re.escape, around)), result)):
                total.false_alarms.append(result)
                total.missed += [result for secret in labelled if secret in result]
            else:
                stand_ins = ("[REDACTED]", "user", "user@example.com")
                total.missed += [result for text in kept.groups() if text not in stand_ins]
    return total


def main() -> None:
    for name, snippets in parts().items():
        found = score(snippets)
        print(f"{name}: {found.secrets - len(found.missed)} of {found.secrets} secrets redacted whole; ", end="")
        print(f"{len(found.false_alarms)} lines changed wrongly ({found.clean_lines} lines hold no secret)")
        print(
            *(f"  missed: {line}" for line in found.missed),
            *(f"  false: {line}" for line in found.false_alarms),
            sep="\n",
        )


if __name__ == "__main__":
    main()
