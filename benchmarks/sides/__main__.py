"""One job in a process of its own: `python -m sides JOB SCRATCH` writes SCRATCH/result.json."""

import json
import sys
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

import torch

from job import Job
from timed import Case

given, scratch = json.loads(sys.argv[1]), Path(sys.argv[2])
job = Job(**given | {"case": Case(**given["case"])})
module = {"patched_trl": "trl", "trl_vllm": "trl"}.get(job.side, job.side)
result = import_module(f"sides.{module}").run(job, scratch)
if torch.cuda.is_available():
    result = replace(result, peak=torch.cuda.max_memory_allocated())
(scratch / "result.json").write_text(json.dumps(asdict(result)))
