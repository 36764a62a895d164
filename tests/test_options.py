"""Options whose effect no other test shows."""

import json
import shutil
import threading

import pytest

import seewell
from games import Slideshow, length
from runs import ROWS
from seewell.errors import ModelError

SHORT = {"steps": 1, "batch_size": 2, "skip_checks": True}


def test_lora_alpha_scales_the_first_gradient(load, tmp_path):
    once, twice = (
        seewell.sft(load("gemma3"), ROWS, out=tmp_path / str(alpha), lora_alpha=alpha, **SHORT)
        for alpha in (8, 16)
    )
    assert twice.metrics[0]["grad_norm"] == pytest.approx(2 * once.metrics[0]["grad_norm"])


def test_the_seed_of_a_run_decides_its_order_of_rows(load, tmp_path):
    first, again, other = (
        seewell.sft(load("gemma3"), ROWS, out=tmp_path / name, seed=seed, **SHORT).metrics[0]
        for name, seed in [("first", 0), ("again", 0), ("other", 1)]
    )
    assert first["loss"] == again["loss"] != other["loss"]


def test_sight_every_sets_the_steps_that_measure_it(load, tmp_path):
    run = seewell.sft(load("gemma3"), ROWS, out=tmp_path / "run", steps=5, sight_every=3)
    assert [line["step"] for line in run.metrics if "sight" in line] == [1, 3, 5]


def test_each_clip_acts_from_the_second_update_on_a_rollout(load, tmp_path):
    options = SHORT | {"steps": 2, "updates_per_rollout": 2, "max_new_tokens": 4, "lr": 1e-2}

    def losses(low, high):
        clips = {"clip_low": low, "clip_high": high, "out": tmp_path / f"{low}-{high}"}
        run = seewell.rl(load("gemma3"), ROWS, reward=length, **options, **clips)
        return [line["loss"] for line in run.metrics]

    free, *clipped = losses(1, 100), losses(0, 100), losses(1, 0)
    assert all(each[0] == free[0] and each[1] > free[1] for each in clipped)


def test_pass_reward_is_the_least_reward_of_a_pass(load):
    def half(completions, **_):
        return [0.5] * len(completions)

    model, options = load("gemma3"), {"reward": half, "max_new_tokens": 1}
    assert seewell.evaluate(model, ROWS, **options).pass_at == {1: 0}
    assert seewell.evaluate(model, ROWS, pass_reward=0.5, **options).pass_at == {1: 1}


def test_max_envs_bounds_the_open_environments_and_tasks_counts_them(load):
    lock, opened, most = threading.Lock(), set(), []

    class Counted(Slideshow):
        def reset(self, seed):
            with lock:
                opened.add(self)
                most.append(len(opened))
            return super().reset(seed)

        def close(self):
            opened.remove(self)

    found = seewell.evaluate(load("gemma3"), env=Counted, tasks=5, max_envs=2, max_new_tokens=1)
    assert (found.rows, max(most)) == (5, 2)


def test_show_is_how_many_rows_inspect_shows(folder_of):
    found = [seewell.inspect(folder_of("gemma3"), ROWS, show=count) for count in (0, 2)]
    assert [[place for place, _ in each.examples] for each in found] == [[], ["row 0", "row 1"]]


@pytest.mark.parametrize("call", ["load", "inspect", "export"])
def test_a_models_own_code_runs_only_if_it_is_trusted(folder_of, tmp_path, monkeypatch, call):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder = shutil.copytree(folder_of("gemma3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise ValueError('its own code ran')")
    arguments = {"load": {}, "inspect": {"data": ROWS}, "export": {"out": tmp_path / "out"}}[call]
    with pytest.raises(ModelError, match="its own code ran"):
        getattr(seewell, call)(folder, trust_remote_code=True, **arguments)
    getattr(seewell, call)(folder, **arguments)
