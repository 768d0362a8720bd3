"""Numbers that the page shows mean what they seem to, and are written as people write them."""

from tabs.components import frame
from tabs.runs import tab as runs_tab
from workbench import units
from workbench.config.train import TrainConfig
from workbench.evaluation import report
from workbench.machine import GIB, Machine
from workbench.runs.store import manage
from workbench.runs.store.folder import Run


def test_a_small_file_has_a_size():
    assert [units.size(amount) for amount in (312, 1024, 3 * 2**20)] == ["312 B", "1 KiB", "3 MiB"]


def test_a_large_perplexity_has_no_exponent():
    assert [report._number(49_940.3), report._number(1200, "+"), report._number(2.5)] == ["49,940", "+1,200", "2.500"]


def test_a_macs_header_compares_all_memory_in_use_with_all_memory(monkeypatch):
    monkeypatch.setattr(frame, "this_machine", lambda: Machine("apple", "M2", 16 * GIB * 2 // 3, ("mlx",), True))
    monkeypatch.setattr(frame, "host_memory", lambda: 16 * GIB)
    monkeypatch.setattr(frame, "memory_in_use", lambda: 12 * GIB)
    assert "12.0 GiB of 16.0 GiB in use" in frame._header()


def test_a_run_with_rewards_is_listed_and_charted_by_its_reward():
    run = Run.create(TrainConfig(model="m", data=("d",), objective="grpo", reward=("json",)))
    metrics = {"step": 1, "loss": 0.0, "reward": 0.625, "tokens": 9, "seconds": 1, "peak_memory": 1}
    run.metrics_journal.append(metrics)
    run.update_status(state="finished", step=1, steps=1, metrics=metrics)
    table, charts = runs_tab.table(manage.summaries(), [], []), runs_tab.curves([run])
    assert "reward 0.6250" in table and "0.0000" not in table
    assert "Reward" in charts and "Loss" not in charts
