"""ms-swift's `sft`, in an environment of its own that has no seewell."""

import json
import os
from pathlib import Path
from typing import Any

from swift import SftArguments
from swift.pipelines.train.sft import SwiftSft

from job import RANK, Job, Result, training_work
from sides.counting import Clock, trainable
from sides.peer import IS_CUDA, reading, trainer_settings

AUDIO_TOKENS_A_SECOND = 25
# The only difference allowed: its older processor keeps a pair of markers around all the frames.
TOKENS_AROUND_A_VIDEO = 2


class Counted(SwiftSft):
    clock: Clock
    tokens = 0

    def train(self, trainer: Any) -> Any:
        step = trainer.training_step

        def counted(model: Any, inputs: dict[str, Any], *rest: Any) -> Any:
            self.tokens += int(inputs["attention_mask"].sum())
            return step(model, inputs, *rest)

        trainer.training_step = counted
        trainer.add_callback(reading(self.clock))
        return super().train(trainer)


def run(job: Job, scratch: Path) -> Result:
    case, data = job.case, scratch / "messages.jsonl"
    os.environ["MODELSCOPE_CACHE"] = str(scratch)
    rows = (
        {"messages": row["prompt"] + row["completion"], case.kind: row[case.kind]}
        for row in job.rows()
    )
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = SftArguments(
        model=job.model,
        model_type=case.model,
        template=case.model,
        check_model=False,
        use_hf=True,
        torch_dtype=job.dtype,
        fp16=False,
        device_map="cuda:0" if IS_CUDA else "cpu",
        attn_impl="sdpa",
        dataset=[str(data)],
        strict=True,
        output_dir=str(scratch / "run"),
        tuner_type="lora",
        lora_rank=RANK,
        lora_alpha=2 * RANK,
        lora_dropout=0,
        target_regex=job.targets,
        vit_gradient_checkpointing=False,
        **trainer_settings(job),
    )
    pipeline = Counted(arguments)
    # Its templates know these ids by heart, and the random models have a tokenizer of their own.
    for name in ("image_token_id", "video_token_id"):
        setattr(pipeline.template, name, getattr(pipeline.model.config, name, None))
    if case.kind == "audios":
        expand_audio(pipeline.template, AUDIO_TOKENS_A_SECOND * case.images)
    pipeline.clock = clock = Clock()
    pipeline.main()
    videos = case.epochs * sum(len(row.get("videos", [])) for row in job.rows())
    work = training_work(case, len(clock.ends), pipeline.tokens - TOKENS_AROUND_A_VIDEO * videos, 0)
    return Result(clock.ends, work | {"trainable": trainable(pipeline.model)})


def expand_audio(template: Any, count: int) -> None:
    """Repeat the placeholder, as Qwen2-Audio's processor does. ms-swift leaves that to a path in
    the model which no longer works in transformers 5."""
    tag, token = template.replace_tag, "<|AUDIO|>"
    template.replace_tag = lambda *given: [s.replace(token, token * count) for s in tag(*given)]
