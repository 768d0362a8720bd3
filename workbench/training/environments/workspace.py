"""The `workspace` environment: find, read and edit a few small files that are held in memory.

It touches no disk and runs no code that the model wrote. A row gives the `files` at the start and those that are
`expected` at the end, each as {path: text}. The class is also an example of what `--environment FILE.py:CLASS` takes.
"""

from typing import Any


class Workspace:
    """Each public method but `reset` and `get_reward` is a tool, and its docstring is what the model reads."""

    def reset(self, files: dict[str, str], expected: dict[str, str], **other_columns: Any) -> None:
        """Start a task, from the columns of its row."""
        self._files, self._expected = dict(files), expected

    def get_reward(self) -> float:
        """1 if every file is as expected, and otherwise 0."""
        return float(self._files == self._expected)

    def search(self, text: str) -> str:
        """Find the lines that hold a text.

        Args:
            text: The text.
        """
        lines = [(path, line) for path, content in self._files.items() for line in content.splitlines()]
        return "\n".join(f"{path}: {line}" for path, line in lines if text in line) or "Nothing found."

    def read(self, path: str) -> str:
        """Show a file.

        Args:
            path: The file.
        """
        if path not in self._files:
            raise ValueError(f"No such file. The files are {', '.join(self._files)}.")
        return self._files[path]

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace a text that is in a file once.

        Args:
            path: The file.
            old: The text.
            new: Its replacement.
        """
        content = self.read(path)
        if content.count(old) != 1:
            raise ValueError(f"That text is in the file {content.count(old)} times, not once.")
        self._files[path] = content.replace(old, new)
        return "Edited."
