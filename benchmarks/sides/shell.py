"""seewell from the shell: the real command, and the work that its output shows."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from job import Job, Result, json_lines
from process import Finished, measured
from sides.counting import float32_weights
from sides.ours import command_options, evaluated, model_options, scored, trained

PRINTING = ("eval", "inspect", "check")


def run(job: Job, scratch: Path) -> Result:
    finished = measured(command(job, scratch), scratch)
    result = shown(job, finished, scratch / "out")
    return replace(result, peak=finished.peak, whole=finished.seconds)


def command(job: Job, scratch: Path) -> list[object]:
    method = job.case.method
    words = [sys.executable, "-m", "seewell", "rl" if method == "episodes" else method, job.model]
    words += [] if method == "export" else [job.data]
    words += ["--json"] if method in PRINTING else ["--out", scratch / "out"]
    for name, value in (model_options(job, scratch) | command_options(job)).items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            words += [f"{flag}={key}={json.dumps(each)}" for key, each in value.items()]
        else:
            words.append(flag if value is True else f"{flag}={value}")
    return words


def shown(job: Job, finished: Finished, out: Path) -> Result:
    case = job.case
    printed = json.loads(finished.output) if case.method in PRINTING else {}
    match case.method:
        case "generate":
            # Its lines hold only texts, but it logs how many of them ran into the limit.
            logged = re.search(r"(\d+) of \d+ answers hit", finished.errors)
            answers = min(len(json_lines(out)), int(logged[1]) if logged else 0)
            work = {"sampled": answers * case.new_tokens}
        case "score":
            work = scored(json_lines(out))
        case "eval":
            work = evaluated(case, printed)
        case "inspect":
            work = {name: printed[name] for name in ("rows", "tokens")}
        case "check":
            work = {"probes": len(printed["probes"])}
        case "export":
            work = {"weights": float32_weights(out)}
        case _:
            # A whole model's files do not say which of its weights were trained.
            weights = None if case.train == "full" else float32_weights(out / "model")
            return trained(case, json_lines(out / "metrics.jsonl"), weights)
    return Result([], work)
