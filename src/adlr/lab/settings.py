"""What a run is made from. Equal settings give equal numbers on one machine."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Setup:
    """What all runs of a comparison share."""

    data: str
    fingerprint: str
    model: str
    steps: int
    batch_size: int
    augment: bool
    precision: str


@dataclass(frozen=True)
class Method:
    optimizer: str
    rule: str | None = None
    lr: float | None = None  # None where no starting rate is needed
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """Names a row of the table: everything but the rate."""
        details = [self.rule or "", *(f"{k}={v}" for k, v in sorted(self.options.items()))]
        return " ".join([self.optimizer, *details]).strip()


@dataclass(frozen=True)
class Run:
    setup: Setup
    method: Method
    seed: int

    @property
    def name(self) -> str:
        rate = "" if self.method.lr is None else f"_lr={self.method.lr!r}"
        return f"{self.method.label.replace(' ', '_')}{rate}_seed={self.seed}"

    def as_json(self) -> dict[str, Any]:
        return asdict(self.setup) | asdict(self.method)
