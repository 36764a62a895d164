"""What is timed. Unless a case says otherwise: SmolVLM-256M, one tile, LoRA on the decoder."""

from dataclasses import dataclass
from typing import Literal

Training = Literal["sft", "dpo", "rl", "episodes"]
Running = Literal["generate", "score", "eval", "inspect", "export", "check"]
Shape = Literal["smolvlm", "smolvlm2", "qwen3_vl", "qwen3_5", "qwen2_audio"]


@dataclass(frozen=True)
class Case:
    method: Training | Running
    steps: int = 2
    """In an epoch, on a CPU. The data has `steps * rows_a_step` rows."""
    scales: bool = True
    """Whether --scale multiplies the steps."""
    epochs: int = 1
    model: Shape = "smolvlm"
    tiles: Literal[1, 5, 13] = 1
    """13 is the processor's default for these photographs."""
    rows_a_step: int = 8
    kind: Literal["images", "videos", "audios"] = "images"
    images: int = 1
    """In a row. A video or a clip of audio has that many seconds."""
    questions: int = 1
    """Rows that show the same media."""
    train: Literal["lora", "tower", "full"] = "lora"
    new_tokens: int = 32
    is_natural: bool = False
    """Completions end when the model ends them, and `new_tokens` is only their limit."""
    group_size: int = 8
    turns: int = 8
    peers: tuple[str, ...] = ("trl",)
    """Modules of sides/. The fastest counts."""
    has_float32_peer: bool = False
    """TRL keeps its own default precision: float32 weights, under autocast."""
    side: Literal["seewell", "patched_trl"] = "seewell"


PLAIN = ("transformers",)
BOTH = ("trl", "swift")
CASES = {
    "rl": Case("rl", rows_a_step=2),
    "rl-5-tiles": Case("rl", steps=1, rows_a_step=2, tiles=5),
    "rl-16-tokens": Case("rl", rows_a_step=2, new_tokens=16, is_natural=True),
    "rl-512-tokens": Case("rl", steps=1, rows_a_step=2, new_tokens=512, is_natural=True),
    "rl-qwen3-vl": Case("rl", rows_a_step=2, model="qwen3_vl"),
    "rl-qwen3.5": Case("rl", rows_a_step=2, model="qwen3_5"),
    "episodes": Case(
        "episodes", steps=1, scales=False, rows_a_step=1, new_tokens=8, group_size=4, peers=PLAIN
    ),
    "dpo": Case("dpo"),
    "sft": Case("sft", epochs=3),
    "sft-5-steps": Case("sft", steps=5, scales=False),
    "sft-13-tiles": Case("sft", steps=1, rows_a_step=4, tiles=13),
    "sft-10-questions": Case("sft", rows_a_step=10, questions=10),
    "sft-8-images": Case("sft", rows_a_step=2, images=8),
    "sft-video": Case("sft", rows_a_step=2, model="smolvlm2", kind="videos", images=4),
    "sft-text": Case("sft", steps=4, images=0),
    "sft-tower": Case("sft", train="tower"),
    "sft-full": Case("sft", train="full"),
    "sft-full-float32-peer": Case("sft", train="full", has_float32_peer=True),
    "sft-qwen3-vl": Case("sft", model="qwen3_vl", peers=BOTH),
    "sft-qwen3-vl-video": Case(
        "sft", rows_a_step=2, model="qwen3_vl", kind="videos", images=4, peers=BOTH
    ),
    "sft-audio": Case(
        "sft", rows_a_step=4, model="qwen2_audio", kind="audios", images=10, peers=BOTH
    ),
    "generate": Case("generate", peers=PLAIN),
    "score": Case("score", steps=4, peers=PLAIN),
    "eval": Case("eval", peers=PLAIN),
    "inspect": Case("inspect", steps=25, peers=PLAIN),
    "export": Case("export", steps=1, scales=False, peers=("peft",)),
    "check": Case("check", steps=1, scales=False, peers=()),
    "trl-patch": Case("rl", rows_a_step=2, side="patched_trl"),
}
