"""What a side is asked to do, and what it reports. Every peer's environment can import this."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from timed import Case

RANK = 16
LR = 2e-4
TILINGS = {1: {"do_image_splitting": False}, 5: {"size": {"longest_edge": 1024}}, 13: {}}


class BenchmarkError(Exception):
    """A process failed, or the sides did unequal work."""


@dataclass(frozen=True)
class Job:
    side: str
    case: Case
    model: str
    data: str
    dtype: str
    micro_batch: int = 8
    """Rows or completions that a peer takes in one pass; it accumulates gradients over the rest."""

    @property
    def tiling(self) -> dict[str, Any]:
        return TILINGS[self.case.tiles] if self.case.model == "smolvlm" else {}

    @property
    def lengths(self) -> dict[str, int]:
        """Keywords that transformers and seewell both take."""
        fewest = {} if self.case.is_natural else {"min_new_tokens": self.case.new_tokens}
        return {"max_new_tokens": self.case.new_tokens, **fewest}

    @property
    def targets(self) -> str:
        """The layers that get LoRA."""
        tower = r"|.*vision_model.*(_proj|fc\d)" * (self.case.train == "tower")
        return r".*(text|language)_model.*_proj(_\w+)?" + tower

    def rows(self) -> list[dict[str, Any]]:
        return json_lines(Path(self.data))


@dataclass(frozen=True)
class Result:
    ends: list[float]
    """Seconds from the loaded model to the end of each step."""
    work: dict[str, int]
    """Counts that every side must agree on."""
    sampled: int = 0
    """Tokens drawn in RL."""
    watching: float = 0
    """The seconds of `ends[-1]` that went into probes, the sight score and examples."""
    counts: dict[str, int] = field(default_factory=dict)
    """What flops.py needs, under the names of seewell's metrics."""
    losses: list[list[float]] = field(default_factory=list)
    """TRL's loss and gradient norm in each step."""
    peak: int = 0
    whole: float = 0
    """Seconds for the whole process, start-up included."""


def json_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def training_work(case: Case, steps: int, tokens: int, sampled: int) -> dict[str, int]:
    """Completions of natural length differ between the sides, so only their prompts count."""
    return {"steps": steps, "tokens": tokens - sampled * case.is_natural}
