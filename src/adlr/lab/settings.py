"""What a run is made from. Equal settings give equal numbers on one machine."""

import hashlib
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self

NAMED_DATA = ("digits", "cifar10")
BATCH_SIZE = 100
SEARCH_SEED = 0
OURS = "adlr"  # how the names of this library's optimizers begin


@dataclass(frozen=True)
class Request:
    """What a user asks for, before the data is read."""

    data: str = "digits"
    model: str = "small"
    task: str | None = None
    size: int | None = None
    steps: int = 1_000
    batch_size: int | None = None
    augment: bool = False
    precision: str = "auto"
    tests: int = 10
    validation: float = 0.0
    anneal: bool = False
    search: bool = False
    horizon: int | None = None

    SHARED: ClassVar = ("data", "model", "steps", "augment", "tests", "anneal", "search", "horizon")


@dataclass(frozen=True)
class Setup:
    """What all runs of a comparison share."""

    data: str = field(compare=False)  # a name for people: the fingerprint identifies it
    fingerprint: str
    model: str
    steps: int
    batch_size: int
    augment: bool = False
    precision: str = "float32"
    metric: str = "accuracy"  # the score that decides
    tests: int = 10
    validation: int = 0  # examples held out for choosing among settings; -1 for a stream
    anneal: bool = False
    search: bool = False  # rates are searched on SEARCH_SEED, and the other seeds are reported
    horizon: int | None = None  # the length that optimizers plan for, if the run stops earlier
    maximize: bool = False
    overlap: float = field(default=0.0, compare=False)  # of the test set with the training set

    @property
    def judged(self) -> str:
        """The split that tells whether a run has learnt anything."""
        return "validation" if self.validation else "test"

    @property
    def sign(self) -> int:
        """Times a score, it makes higher better."""
        return 1 if self.maximize or self.metric == "accuracy" else -1


@dataclass(frozen=True)
class Method:
    optimizer: str
    rule: str | None = None
    lr: float | None = None  # None where no starting rate is needed
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    code: str = ""  # identifies the optimizer's and the trainer's; format 1 has none
    fixed: bool = False  # at the user's own rate, beside others that are searched

    @property
    def is_ours(self) -> bool:
        return re.split("[-.]", self.optimizer)[0] == OURS or self.rule == "drift"

    @property
    def label(self) -> str:
        """Names a row of the table: everything but a rate that is searched."""
        options = [f"{key}={_plain(value)}" for key, value in sorted(self.options.items())]
        options += [f"lr={self.lr!r}"] if self.fixed else []
        return " ".join(filter(None, [self.optimizer, self.rule, *options]))


@dataclass(frozen=True)
class Run:
    setup: Setup
    method: Method
    seed: int

    @property
    def name(self) -> str:
        """Safe as a folder's name on any system, and unlike that of any other setting or seed."""
        label = self.method.label
        slug = file_name(label)
        if slug != label.replace(" ", "_"):
            slug += "_" + hashlib.sha256(label.encode()).hexdigest()[:8]
        rate = "" if self.method.lr is None or self.method.fixed else f"_lr={self.method.lr!r}"
        return f"{slug}{rate}_seed={self.seed}"

    def as_json(self) -> dict[str, Any]:
        return asdict(self.setup) | asdict(self.method)

    @classmethod
    def from_json(cls, settings: dict[str, Any], seed: int) -> Self:
        setup, method = (
            {key.name: settings[key.name] for key in fields(kind) if key.name in settings}
            for kind in (Setup, Method)
        )
        return cls(Setup(**setup), Method(**method), seed)


def file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9.=-]+", "_", text.lower())[:80]


def _plain(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else repr(value)
