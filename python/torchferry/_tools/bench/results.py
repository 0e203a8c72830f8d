"""The shape of a report, which is also that of its JSON."""

from typing import Literal, TypedDict

Kind = Literal["real", "simulated", "stand-in"]
Metric = Literal["returned", "arrived", "modelled"]
Role = Literal["torchferry", "peer", "limit"]
Values = Literal["right", "wrong", "unchecked", "failed"]


class Header(TypedDict):
    kind: Kind
    device: str
    device_name: str
    cpu: str
    cores: int
    threads: int
    torch: str
    python: str


class Spread(TypedDict):
    """Seconds."""

    median: float
    lower_quartile: float
    upper_quartile: float


class Calls(TypedDict):
    copies: int
    kernels: int
    host_waits: int
    bytes: int


class Row(TypedDict):
    """One contender. What the machine cannot measure is None."""

    name: str
    role: Role
    values: Values
    leaves_pinned: bool
    """Whether the results of a download stay in pinned memory."""
    error: str | None
    returned: Spread | None
    arrived: Spread | None
    modelled: Spread | None
    calls: Calls | None
    peak_bytes: int | None
    """The most device memory that it had during a run, in the workloads that measure that."""
    speedup: float | None
    """Over the fastest peer that counts, in the result's `compared_by`. None for a contender that does not count."""


class Result(TypedDict):
    workload: str
    case: str
    """Tells the results of one workload and direction apart. It is empty if there is only one."""
    direction: Literal["up", "down"]
    description: str
    bytes: int
    rounds: int
    compared_by: Metric
    rows: list[Row]


class Report(TypedDict):
    machine: Header
    quick: bool
    compared_by: Metric
    peers: dict[str, str]
    """The version of each installed peer."""
    results: list[Result]
    problems: list[str]
    """Why the run fails, if it does."""
