"""seewell from Python."""

from pathlib import Path
from typing import get_args

import seewell
from job import BenchmarkError, Job, Result
from sides.counting import Clock, float32_weights, trainable
from sides.ours import command_options, evaluated, model_options, scored, trained
from timed import Training

FUNCTIONS = {"episodes": "rl", "eval": "evaluate", "generate": "load", "score": "load"}


def run(job: Job, scratch: Path) -> Result:
    case, method, out = job.case, job.case.method, scratch / "out"
    loading, options = model_options(job, scratch), command_options(job)
    function = getattr(seewell, FUNCTIONS.get(method, method))  # An import, before the clock.
    model = None if method in ("inspect", "export") else seewell.load(job.model, **loading)
    clock = Clock()
    if method in get_args(Training):
        metrics = function(model, job.data, out=out, **options).metrics
        return trained(case, metrics, trainable(model.network))
    if method == "export":
        function(job.model, out=out, **options)
        return Result(clock.read(), {"weights": float32_weights(out)})
    if method == "inspect":
        found = function(job.model, job.data, **loading)
        return Result(clock.read(), {"rows": found.rows, "tokens": found.tokens})
    if method == "check":
        if not (found := function(model, job.data)).passed:
            raise BenchmarkError(str(found))
        return Result(clock.read(), {"probes": len(found.probes)})
    if method == "score":
        work = scored([vars(sample) for sample in model.scored_samples(job.data)])
    elif method == "generate":
        groups = model.completions(job.data, **options)
        work = {"sampled": sum(len(each.token_ids) for group in groups for each in group)}
    else:
        work = evaluated(case, vars(function(model, job.data, **options)))
    ends = clock.read()

    # These commands keep no metrics, so their rows are counted once the clock has stopped.
    found, passes = seewell.inspect(model, job.data), 2 if method == "eval" else 1
    sampled = work.get("sampled", 0)
    counts = {
        "tokens": passes * found.tokens + sampled,
        "tokens_computed": passes * found.tokens_distinct + sampled,
        "tokens_trained": sampled or work["scored"],
        "media_encoded": found.media_distinct,
    }
    return Result(ends, {"tokens": passes * found.tokens} | work, counts=counts)
