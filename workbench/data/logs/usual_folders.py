"""Where agents keep their logs. Only folders are listed here, and no log is opened."""

import os
from pathlib import Path


def usual_folders() -> dict[str, Path]:
    """Those that exist, by a label that names the agent and, where its folders tell, the project."""

    def base(variable: str, usual: str) -> Path:
        return Path(os.environ.get(variable) or Path.home() / usual)

    by_project = {
        "Claude Code": base("CLAUDE_CONFIG_DIR", ".claude") / "projects",
        "pi": base("PI_CODING_AGENT_DIR", ".pi/agent") / "sessions",
    }
    folders = {}
    for agent, root in by_project.items():
        if projects := sorted(folder for folder in root.glob("*") if folder.is_dir()):
            folders[f"{agent}: all projects"] = root
            folders |= {f"{agent}: {project.name.strip('-')}": project for project in projects}
    if (codex := base("CODEX_HOME", ".codex") / "sessions").is_dir():  # by day; --log-project chooses among them
        folders["Codex: all projects"] = codex
    return folders
