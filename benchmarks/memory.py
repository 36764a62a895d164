"""Memory for each process under torchrun, and over a long run that outgrows both caches."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import cyclopts
import psutil
from PIL import Image

import seewell
from shapes import model_of
from timed import Case
from workload import write_rows

app = cyclopts.App()
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}


@app.command
def layouts() -> None:
    """Two steps on all the decoder's weights of SmolVLM-256M, in float32."""
    # seewell sets this when it shards. Here every row has it, so that only sharding differs.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    print("| Processes | Flags | Peak memory of each |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        model = model_of(Path(scratch, "model"))
        data = write_rows(Path(scratch, "rows.jsonl"), Case("sft", rows_a_step=2))
        for rank, (count, options) in enumerate(
            [(2, {}), (2, {"shard": True}), (2, {"tensor_parallel": 2}), (4, {"shard": True})]
        ):
            words = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            words += [f"--nproc-per-node={count}", "--local-addr=127.0.0.1", __file__, "one"]
            words += [model, str(data), f"{scratch}/{rank}", json.dumps(options)]
            peaks = subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL).split()
            print(f"| {count} | {options} | {', '.join(sorted(peaks))} GB |", flush=True)


@app.command(show=False)
def one(model: str, data: str, out: str, options: str) -> None:
    settings = {"dtype": "float32", "lora_rank": 0, "steps": 2, "skip_checks": True}
    settings |= {"cache_dir": Path(out).with_name("cache")}
    seewell.sft(model, data, out=out, processor_option=ONE_TILE, **settings | json.loads(options))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}\n", end="")


@app.command
def long(steps: int = 2000) -> None:
    """Two epochs of two new images a step, on a shallow random model with a 0.2 GB disk cache."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        model, held = model_of(Path("model"), size="shallow"), []
        for index in range(steps):
            Image.new("RGB", (64, 64), (index % 256, index // 256, 0)).save(f"{index}.png")
        rows = [
            {"image": f"{index}.png", "prompt": "the", "answer": "sky"} for index in range(steps)
        ]
        register_optimizer_step_post_hook(
            lambda *_: held.append(psutil.Process().memory_info().rss)
        )
        options = {"cache_dir": "cache", "cache_size": 0.2, "epochs": 2, "batch_size": 2}
        run = seewell.sft(
            model, rows, out="run", dtype="float32", processor_option=ONE_TILE, **options
        )
        print("| Steps | Most memory | Images encoded |\n| --- | --- | --- |")
        for start in range(0, steps, span := steps // 8):
            encoded = sum(line["media_encoded"] for line in run.metrics[start : start + span])
            most = max(held[start : start + span]) / 1e9
            print(f"| {start + 1} to {start + span} | {most:.2f} GB | {encoded} of {2 * span} |")
        stored = sum(path.stat().st_size for path in Path("cache").rglob("*.safetensors"))
        print(f"On disk: {stored / 1e9:.4f} GB")


if __name__ == "__main__":
    app()
