import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def rows(environment, *names):
    command = [sys.executable, ROOT / "benchmarks" / "ddp_networks.py", *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("|")]


def undocumented(table):
    """The manual leaves out the networks that need nothing."""
    manual = (ROOT / "docs" / "ddp.md").read_text().splitlines()
    return [row for row in table if (row in manual) == row.endswith("| default | 0 |  |")]


def test_a_few_networks_train_as_the_documented_table_says():
    table = rows(None, "UNet", "UNETR", "BasicUNetPlusPlus", "SegResNetVAE", "SwinUNETR (checkpointing)")
    assert len(table) == 7 and not undocumented(table)


@pytest.mark.extended
def test_the_same_class_has_other_unused_parameters_on_the_older_stack(older_env):
    assert rows(older_env, "UNETR")[-1].startswith("| UNETR | static_graph | 84 |")


@pytest.mark.extended
@pytest.mark.timeout(3600)
def test_the_whole_table():
    assert not undocumented(rows(None))
