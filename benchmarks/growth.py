"""Whole commands at a usual size and at ten times it, on a shallow model so that size decides."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from job import Job
from process import Finished, measured
from shapes import model_of
from sides.shell import command
from timed import Case
from workload import WORDS, write_rows

PICTURES = 1000
Growing = Callable[[str, Path, int], list[object]]
"""From the model, a folder of its own and a size, to the words of a command."""


def words_of(case: Case, model: str, data: Path) -> list[object]:
    return command(Job("shell", case, model, str(data), "auto"), data.parent)


def pictured(folder: Path, count: int, answer: str = "A colour.") -> Path:
    """`count` rows, of which no two in a thousand have the same small image."""
    for index in range(min(count, PICTURES)):
        Image.new("RGB", (64, 64), (index % 256, index // 256, 0)).save(folder / f"{index}.png")
    with (data := folder / "rows.jsonl").open("w") as file:
        for index in range(count):
            row = {"image": f"{index % PICTURES}.png", "question": f"What is picture {index}?"}
            file.write(json.dumps(row | {"answer": answer}) + "\n")
    return data


def rows(model: str, folder: Path, count: int) -> list[object]:
    return [*words_of(Case("sft"), model, pictured(folder, count)), "--steps=1"]


def images(model: str, folder: Path, count: int) -> list[object]:
    return words_of(Case("score"), model, pictured(folder, count))


def length(model: str, folder: Path, tokens: int) -> list[object]:
    """A word is a token, and the image and the question take about 100."""
    words = WORDS.split()
    answer = " ".join(words[rank % len(words)] for rank in range(tokens - 100))
    return words_of(Case("sft"), model, pictured(folder, 1, answer))


def rl(field: str, model: str, folder: Path, size: int) -> list[object]:
    """One step on one prompt or task, with `size` for that field of its case."""
    played = {"method": "episodes", "group_size": 2, "new_tokens": 8}
    fields = played if field == "turns" else {"method": "rl"}
    case = Case(steps=1, rows_a_step=1, **fields | {field: size})
    return words_of(case, model, write_rows(folder / "rows.jsonl", case))


GROWING: dict[str, tuple[Growing, int]] = {
    "Rows of JSON Lines, one `sft` step": (rows, 100_000),
    "Distinct images, `score`": (images, 100),
    "Group size, one `rl` step": (partial(rl, "group_size"), 8),
    "Turns, one `rl` step on 2 episodes": (partial(rl, "turns"), 8),
    "Tokens in a row, one `sft` step": (length, 800),
    "Tokens in each of 8 completions, one `rl` step": (partial(rl, "new_tokens"), 50),
}


def oversized(model: str, folder: Path, side: int) -> list[object]:
    words = images(model, folder, 1)
    Image.new("1", (side, side)).save(folder / "0.png")
    return words


def finished(growing: Growing, model: str, size: int, status: int = 0) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        return measured(growing(model, Path(folder), size), Path(folder), status)


def print_row(label: str, sizes: str, *runs: Finished) -> None:
    times = ", ".join(f"{each.seconds:.1f} s" for each in runs)
    peaks = ", ".join(f"{each.peak / 1e9:.2f} GB" for each in runs)
    print(f"| {label} | {sizes} | {times} | {peaks} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = model_of(Path(folder), size="shallow")
        print("| What grows | Sizes | Time | Peak memory |\n| --- | --- | --- | --- |")
        for label, (growing, size) in GROWING.items():
            runs = (finished(growing, model, each) for each in (size, 10 * size))
            print_row(label, f"{size:,} and {10 * size:,}", *runs)
        refusal = finished(oversized, model, 20_000, status=2)
        if "pixels" not in refusal.errors:
            raise SystemExit(f"The image was refused for another reason: {refusal.errors}")
        print_row("Pixels of an image that `score` refuses", "400 million", refusal)


if __name__ == "__main__":
    main()
