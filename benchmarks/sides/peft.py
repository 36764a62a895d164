"""PEFT's own way to merge an adapter."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model

from job import Job, Result
from sides.counting import Clock, float32_weights
from sides.peer import loaded, lora_of, processor_of


def write_adapter(folder: Path, job: Job) -> str:
    """A random adapter for the job's model, for every side to merge."""
    model = transformers.AutoModelForMultimodalLM.from_pretrained(job.model)
    model = get_peft_model(model, lora_of(job))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    model.save_pretrained(folder, save_embedding_layers=False)
    processor_of(job).save_pretrained(folder)
    return str(folder)


def run(job: Job, scratch: Path) -> Result:
    clock = Clock()
    base = PeftConfig.from_pretrained(job.model).base_model_name_or_path
    model, processor = loaded(replace(job, model=base, dtype="float32"))
    PeftModel.from_pretrained(model, job.model).merge_and_unload().save_pretrained(scratch)
    processor.save_pretrained(scratch)
    return Result(clock.read(), {"weights": float32_weights(scratch)})
