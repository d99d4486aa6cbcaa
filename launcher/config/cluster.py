"""The `cluster` section: where `mindlaunch submit` runs a job."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints, model_validator

from launcher.config.section import Section

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
Line = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]+$")]


class Local(Section):
    """msrun on this machine. For several machines, submit on each one with its own `node_rank`."""

    master_addr: Line | None = None
    """The IP address of node 0. Needed for more than one node."""
    master_port: int | None = Field(None, ge=1024, le=65535)
    """Left out, a free port for one node and 8118 for several."""
    node_rank: NonNegativeInt = 0
    """Which of the nodes this machine is."""


class Slurm(Section):
    """sbatch."""

    partition: Line | None = None
    account: Line | None = None
    gres: Line | None = None
    """The cards of one node, as the site names them: `npu:8`."""
    options: tuple[Line, ...] = ()
    """Further sbatch options, each as `--name=value` or `--name`."""
    setup: tuple[str, ...] = ()
    """Shell commands that run before the workers, such as `module load cann`."""


class Volume(Section):
    """Storage that every pod mounts. Give one of `claim` and `host_path`."""

    path: Line
    """Where it is mounted, in the pods and on the machine that submits."""
    claim: Line | None = None
    """The name of a PersistentVolumeClaim."""
    host_path: Line | None = None
    """A folder that every node has mounted."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.claim is None) == (self.host_path is None):
            raise ValueError("give one of claim and host_path")
        return self


class Kubernetes(Section):
    """kubectl: an AscendJob for Ascend cards, an Indexed Job for CPUs."""

    image: Line | None = None
    """A container image in which mindlaunch is installed."""
    context: Line | None = None
    """Left out, kubectl's current context."""
    namespace: Line | None = None
    """Left out, the namespace of the context."""
    volumes: tuple[Volume, ...] = ()
    """They must hold the model, the data and the output."""
    secrets: tuple[Line, ...] = ()
    """Secrets whose keys become environment variables."""
    image_pull_secrets: tuple[Line, ...] = ()
    node_selector: dict[str, str] = {}
    queue: Line = "default"
    """The Volcano queue of an AscendJob."""
    card_resource: Line = "huawei.com/Ascend910"
    """The resource under which nodes offer their cards."""
    card_family: Line = "ascend-910b"
    """The `ring-controller.atlas` label of an AscendJob."""


class Cluster(Section):
    """Read by `mindlaunch submit`."""

    scheduler: Literal["local", "slurm", "kubernetes"] = "local"
    nodes: PositiveInt = 1
    workers_per_node: PositiveInt = 1
    """On Ascend, one for each card."""
    name: Line | None = None
    """The job's name in the queue. Left out, `mindlaunch-` and the run mode."""
    cpus_per_worker: PositiveInt | None = None
    """What to ask of Slurm or Kubernetes."""
    memory_gb_per_worker: PositiveFloat | None = None
    """What to ask of Slurm or Kubernetes."""
    time_limit_minutes: PositiveInt | None = None
    """Slurm requeues the job at this limit, and it resumes. Kubernetes ends it."""
    python: Line | None = None
    """The workers' interpreter. Left out, the one that submits, or `python` in a container."""
    env: dict[str, str | int | float] = {}
    """Environment variables of the workers."""
    local: Local = Field(default_factory=Local)
    slurm: Slurm = Field(default_factory=Slurm)
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)
