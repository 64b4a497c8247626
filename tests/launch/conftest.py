import textwrap
from dataclasses import dataclass, replace

import pytest

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.diagnose.job.root_cause import root_cause
from monai_ddp_ext.launch import Job
from monai_ddp_ext.launch.agent_process import AgentLink
from monai_ddp_ext.launch.stopping import StopRequests
from monai_ddp_ext.launch.supervisor import environment
from tests.launch.faults import left_behind

PRELUDE = """\
import os, signal, sys, time
from monai_ddp_ext.launch import attempt, heartbeat
rank = int(os.environ["RANK"])
"""
GROUP = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
"""


def write_script(folder, body, group=False, name="train.py"):
    script = folder / name
    script.write_text(PRELUDE + GROUP * group + textwrap.dedent(body))
    return script


@dataclass
class Attempts:
    """Runs single attempts through one agent, since each new one would import torch again."""

    agent: AgentLink
    job: Job
    count: int = 0

    def __call__(self, body, workers=2, group=False, **settings):
        self.count += 1
        script = write_script(self.job.state_dir, body, group, f"train_{self.count}.py")
        job = replace(self.job, **{"argv": [str(script)], "placement": Placement.cpu(workers), **settings})
        self.outcome = self.agent.run(job, 0, False, StopRequests(job))
        assert all("launch.agent" in " ".join(command) for command in left_behind(job.state_dir))
        return root_cause(self.outcome)


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attempts")
    job = Job(["-m", "none"], Placement.cpu(2), folder, cwd=folder)
    agent = AgentLink(job, environment(job, folder))
    yield Attempts(agent, job)
    agent.close()
