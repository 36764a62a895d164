"""The model and the settings that the peers have in common."""

from typing import Any

import torch
import transformers

from job import LR, RANK, Job
from sides.counting import Clock

IS_CUDA = torch.cuda.is_available()


def loaded(job: Job) -> tuple[Any, Any]:
    """The model and its processor."""
    model = transformers.AutoModelForMultimodalLM.from_pretrained(
        job.model,
        dtype="float32" if job.case.has_float32_peer else job.dtype,
        device_map="cuda" if IS_CUDA else "cpu",
    )
    if job.case.train == "full":
        model.get_encoder("image").requires_grad_(False)
        model.model.connector.requires_grad_(False)
    return model, processor_of(job)


def processor_of(job: Job) -> Any:
    return transformers.AutoProcessor.from_pretrained(job.model, **job.tiling)


def lora_of(job: Job) -> Any:
    import peft  # A peer that only runs the model should not pay for the import.

    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=job.targets)
    return None if job.case.train == "full" else config


def trainer_settings(job: Job) -> dict[str, Any]:
    """Keywords of transformers' `TrainingArguments`."""
    case = job.case
    a_step = case.rows_a_step * (case.group_size if case.method == "rl" else 1)
    a_pass = max(size for size in range(1, job.micro_batch + 1) if a_step % size == 0)
    return {
        "num_train_epochs": case.epochs,
        "per_device_train_batch_size": a_pass,
        "gradient_accumulation_steps": a_step // a_pass,
        "learning_rate": LR,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        # Autocast of bfloat16 weights and loader processes help a GPU, and only slow a CPU down.
        "bf16": (IS_CUDA or case.has_float32_peer) and job.dtype == "bfloat16",
        "dataloader_num_workers": 8 * IS_CUDA,
        "dataloader_persistent_workers": IS_CUDA,
        "use_cpu": not IS_CUDA,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }


def reading(clock: Clock) -> Any:
    """A callback that reads `clock` after each step."""

    class Reading(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            clock.read()

    return Reading()
