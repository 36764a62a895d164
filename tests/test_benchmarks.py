"""The benchmark's harness: it refuses unequal work, counts operations rightly, and runs."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import seewell

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))
import compare
import flops
import race
import table
from job import BenchmarkError, Job, Result, training_work
from process import measured
from shapes import model_of
from sides.peer import loaded
from timed import CASES, Case
from workload import write_rows

WORK = {"steps": 1, "tokens": 100, "trainable": 10}


@pytest.fixture
def raced(monkeypatch, tmp_path):
    """A race of TRL, ms-swift and seewell, in which the named sides report or raise as told."""

    def run(**sides):
        def measure(job):
            result = sides.get(job.side, Result([2.0], WORK))
            if isinstance(result, Exception):
                raise result
            return result

        monkeypatch.setattr(race, "measure", measure)
        return race.race(Job("seewell", CASES["sft-qwen3-vl"], "", "", "float32"), [2], tmp_path)

    return run


def cells_of(output):
    return [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| `")]


@pytest.mark.parametrize("side", ["trl", "swift", "seewell", "shell"])
@pytest.mark.parametrize("count", WORK)
def test_unequal_work_is_refused(raced, side, count):
    with pytest.raises(BenchmarkError, match="unequal work"):
        raced(**{side: Result([3.0], WORK | {count: WORK[count] + 1})})


def test_only_natural_completions_may_differ():
    for name, may_differ in [("rl", False), ("rl-16-tokens", True)]:
        one, other = (training_work(CASES[name], 1, 100 + drawn, drawn) for drawn in (20, 30))
        assert (one == other) == may_differ


def test_the_fastest_peer_that_runs_counts(raced):
    found = raced(swift=Result([1.0], WORK, whole=9), trl=Result([2.0], WORK, whole=5))
    assert (found.peer_name, found.peer.whole) == ("ms-swift", 5)
    found = raced(swift=BenchmarkError("broken"))
    assert (found.peer_name, found.absent) == ("TRL", ["ms-swift"])
    with pytest.raises(BenchmarkError, match="broken"):
        raced(trl=BenchmarkError("broken"), swift=BenchmarkError("broken"))


def test_a_failed_case_leaves_the_others_to_run(monkeypatch, capsys):
    def compared(name, *_):
        if name == "rl":
            raise BenchmarkError("broken")
        return table.line(f"`{name}`", "fine")

    monkeypatch.setattr(compare, "model_of", lambda *_: "")
    monkeypatch.setattr(compare, "compared", compared)
    with pytest.raises(SystemExit, match="failed: rl"):
        compare.main("rl", "sft", shallow=True)
    assert [row[1] for row in cells_of(capsys.readouterr().out)] == ["Failed: broken", "fine"]


def test_a_process_does_not_inherit_this_ones_peak(tmp_path):
    assert measured([sys.executable, "-c", "pass"], tmp_path).peak < 1e8


@pytest.mark.parametrize(
    ("shape", "train"), [("smolvlm", "full"), ("smolvlm", None), ("qwen3_vl", None)]
)
def test_the_formula_agrees_with_torchs_counter(tmp_path, shape, train):
    case = Case("score", steps=1, rows_a_step=1, model=shape)
    case = replace(case, method="sft", train=train) if train else case
    folder = model_of(tmp_path / "model", shape, "shallow")
    job = Job("seewell", case, folder, str(write_rows(tmp_path / "rows.jsonl", case)), "float32")
    model, processor = loaded(job)
    inputs = {k: v.to(model.device) for k, v in seewell.Collator(processor)(job.rows()).items()}
    answered, tokens = int((inputs.pop("labels") >= 0).sum()), inputs["input_ids"].numel()
    # The counter cannot see into a CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        with torch.set_grad_enabled(bool(train)):
            logits = model(**inputs, logits_to_keep=answered).logits
        if train:
            logits.sum().backward()
    counts = {"tokens": tokens, "tokens_computed": tokens, "tokens_trained": answered}
    result = Result([1.0], WORK if train else {}, counts=counts | {"media_encoded": 1})
    # It also counts the half of causal attention that is masked.
    masked = (3 if train else 1) * tokens**2 / 2 * flops.forward_of(job, tmp_path).pair_attention
    needed = flops.needed_flops(job, result, tmp_path)
    assert needed + masked == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft-10-questions", "generate"])
def test_a_shallow_case_runs_through(capsys, name):
    compare.main(name, shallow=True, scale=1)
    (cells,) = cells_of(capsys.readouterr().out)
    row = dict(zip(table.COLUMNS, cells, strict=True))
    assert row["Ratio"].endswith("x") and row["Shell ratio"].endswith("x")
    assert row["Share of peak"].endswith("%")
