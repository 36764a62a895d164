"""The rows that every side is given."""

import json
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from judges import photographs
from timed import Case

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from recordings import tune, write_audio, write_video

WORDS = (
    "the a roof tower garden flower petal lake tree sky red orange green grey old bright small "
    "wide stands lies behind above beside near with under light shadow stone leaf water edge"
)
AT_LENGTH = "Describe this image in great detail."
ANSWERS = {"dpo": ["chosen", "rejected"]}
ANSWERS |= {method: ["completion"] for method in ("sft", "score", "inspect", "check")}


def write_rows(path: Path, case: Case) -> Path:
    """Rows of distinct photograph crops or tunes, a question, and answers of uneven length."""
    rng, folder, whole = random.Random(0), path.parent, photographs()

    def crop(index: int) -> Image.Image:
        left, top = divmod(index * 7919 % (160 * 67), 67)  # Never the same crop twice.
        return whole[index % 2].crop((left, top, left + 480, top + 360))

    def words(fewest: int, most: int) -> str:
        return " ".join(rng.choices(WORDS.split(), k=rng.randint(fewest, most))).capitalize()

    def media(index: int) -> list[Path]:
        if case.kind == "audios":
            return [write_audio(folder / f"{index}.wav", tune(index, case.images))]
        # The rate that the model takes, so that no side drops or repeats a frame.
        fps = 2 if case.kind == "videos" and case.model != "smolvlm2" else 1
        shown = range(index * case.images * fps, (index + 1) * case.images * fps)
        if case.kind == "videos":
            frames = np.stack([np.asarray(crop(each)) for each in shown])
            return [write_video(folder / f"{index}.mp4", frames, fps, codec="libx264")]
        for each in shown:
            crop(each).save(folder / f"{each}.jpg", quality=90)
        return [folder / f"{each}.jpg" for each in shown]

    lines = []
    for index in range(case.steps * case.rows_a_step):
        question = AT_LENGTH if case.is_natural else words(6, 16) + "?"
        row = {"prompt": [{"role": "user", "content": question}]}
        if case.images:
            row[case.kind] = list(map(str, media(index // case.questions)))
        for key in ANSWERS.get(case.method, []):
            row[key] = [{"role": "assistant", "content": words(8, 56) + "."}]
        # An environment shows its own screens, so its tasks are empty.
        lines.append(json.dumps({} if case.method == "episodes" else row) + "\n")
    path.write_text("".join(lines))
    return path
