"""Each side of a case in a fresh process, and the proof that they did the same work."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from job import BenchmarkError, Job, Result
from process import measured
from shapes import with_tiling
from sides import shell

NAMES = {"trl": "TRL", "trl_vllm": "TRL with vLLM", "swift": "ms-swift", "peft": "PEFT"}
SWIFT_PYTHON = Path(
    os.environ.get("SWIFT_PYTHON") or Path(__file__).parent.parent / ".peers/ms-swift/bin/python"
)


@dataclass(frozen=True)
class Race:
    ours: Result
    shell: Result | None
    peer: Result | None
    """The fastest, with the shortest whole process of any."""
    peer_name: str
    absent: list[str]
    """The peers that could not run."""


def race(job: Job, micro_batches: Sequence[int], folder: Path) -> Race:
    entrants, finished = list(peers_of(job, micro_batches, folder)), []
    for entrant in entrants:
        label = f"{name_of(entrant)}, micro-batch {entrant.micro_batch}"
        try:
            finished.append((entrant, result := measure(entrant)))
            print(f"{label}: {result.ends[-1]:.1f} s, {result.work}", file=sys.stderr)
        except BenchmarkError as error:
            if entrant is entrants[-1] and not finished:
                raise
            print(f"{label} did not run: {error}", file=sys.stderr)
    fastest, peer = min(finished, key=lambda pair: pair[1].ends[-1], default=(job, None))
    if peer:  # One that is slow to start must not flatter the command.
        peer = replace(peer, whole=min(result.whole for _, result in finished))
    ours = measure(replace(job, micro_batch=fastest.micro_batch))
    for entrant, result in finished:
        refuse_unequal(name_of(entrant), result, ours)
    command = measure(replace(job, side="shell")) if job.side == "seewell" else None
    if command:
        refuse_unequal("The command", command, ours)
    absent = {name_of(each) for each in entrants} - {name_of(each) for each, _ in finished}
    return Race(ours, command, peer, name_of(fastest), sorted(absent))


def peers_of(job: Job, micro_batches: Sequence[int], folder: Path) -> Iterator[Job]:
    case = job.case
    peers = [replace(job, side=side) for side in case.peers]
    if (case.method, job.side) == ("rl", "seewell") and has_vllm():
        model = with_tiling(folder / "tiled", job.model, job.tiling) if job.tiling else job.model
        peers.append(replace(job, side="trl_vllm", model=model))
    sizes = micro_batches if case.method in ("sft", "dpo", "rl", "score") else micro_batches[:1]
    if case.method == "score" and torch.cuda.is_available():  # With no backward, far more rows fit.
        sizes = [64, *sizes]
    return (replace(peer, micro_batch=size) for peer in peers for size in sizes)


def has_vllm() -> bool:
    return torch.cuda.is_available() and find_spec("vllm") is not None


def name_of(job: Job) -> str:
    return NAMES.get(job.side, job.side)


def measure(job: Job) -> Result:
    """With a folder and so a cache of its own."""
    python = SWIFT_PYTHON if job.side == "swift" else Path(sys.executable)
    if not python.exists():
        raise BenchmarkError(f"There is no {python}. Run `make .peers/ms-swift`.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if job.side == "shell":
            result = shell.run(job, scratch)
            # Only a process itself knows what it held on a GPU.
            return replace(result, peak=0) if torch.cuda.is_available() else result
        finished = measured([python, "-m", "sides", json.dumps(asdict(job)), scratch], scratch)
        result = Result(**json.loads((scratch / "result.json").read_text()))
        return replace(result, peak=result.peak or finished.peak, whole=finished.seconds)


def refuse_unequal(name: str, theirs: Result, ours: Result) -> None:
    if not theirs.work or not theirs.work.items() <= ours.work.items():
        raise BenchmarkError(f"{name} and seewell did unequal work: {theirs.work}, {ours.work}")
