"""A command's output, time and peak memory."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from job import BenchmarkError

# A child starts with the peak memory of its parent, so this small process stands between them.
MEASURING = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"\\n{status} {time.perf_counter() - start} {peak}", end="")
"""


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    seconds: float
    peak: int


def measured(words: Sequence[object], scratch: Path, status: int = 0) -> Finished:
    """Run `words`, which must exit with `status`."""
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    # With more than one GPU in sight, TRL would use them all.
    env = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    process = subprocess.run(
        [sys.executable, "-c", MEASURING, *map(str, words)],
        capture_output=True,
        text=True,
        errors="replace",
        env=env | {"HF_DATASETS_CACHE": str(scratch / "datasets")},
    )
    if process.returncode:
        raise BenchmarkError(process.stderr)
    output, _, figures = process.stdout.rpartition("\n")
    found, seconds, peak = figures.split()
    if int(found) != status:
        raise BenchmarkError(f"{process.stderr[-6000:].strip()} (exit status {found})")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(output, process.stderr, float(seconds), int(peak) * unit)
