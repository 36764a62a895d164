"""The examples in the docs run, with a tiny model in place of the real one."""

import re
import shlex
import subprocess
from pathlib import Path

import datasets
import pytest
from torch.distributed.run import parse_args

import seewell
import tiny
from launching import results
from recordings import frames, write_video
from seewell.cli.app import main

ROOT = Path(__file__).parent.parent
TEXT = "\n".join(p.read_text() for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))])
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)

# Each example that is not run here, by its first line, and the file and test that cover it.
ELSEWHERE = {
    "make demo": "cli/test_commands.py::test_the_demo_trains_on_digits_that_it_does_not_test_on",
    "make test": "test_docs.py::test_make_knows_every_target",
    "python examples/miniwob_agent.py --out runs/miniwob": (
        "examples/test_miniwob.py::test_the_example_fine_tunes_and_then_plays"
    ),
    "import seewell": (
        "families/test_registry.py::test_the_family_in_the_docs_is_added_by_an_outside_package"
    ),
    '[project.entry-points."seewell.families"]': (
        "families/test_registry.py::test_the_family_in_the_docs_is_added_by_an_outside_package"
    ),
}
FILES = {"pets/labels.csv": "filename,label\n", "reward.py": "def names_it"}
"""Examples that others read, each by some words in it."""


def examples(language):
    return [text for name, text in BLOCKS if name == language]


def example_with(words):
    (found,) = [text for _, text in BLOCKS if words in text]
    return found


def shell_lines(program=None):
    lines = "".join(examples("sh")).replace("\\\n", "").splitlines()
    split = filter(None, (shlex.split(line, comments=True) for line in lines))
    return [words for words in split if program in (None, words[0])]


def test_every_example_is_run_here_or_by_a_test_that_is_named():
    assert TEXT.count("```") == 2 * len(BLOCKS)
    others = [text for name, text in BLOCKS if name not in ("json", "python", "sh", "text")]
    others = [text for text in others if text not in map(example_with, FILES.values())]
    left = [text.splitlines()[0] for text in others]
    left += [" ".join(words) for words in shell_lines() if words[0] not in ("seewell", "torchrun")]
    assert sorted(left) == sorted(ELSEWHERE)
    for file, test in (each.split("::") for each in ELSEWHERE.values()):
        assert f"def {test}(" in (ROOT / "tests" / file).read_text()


def test_make_knows_every_target():
    for target in set(re.findall(r"(?:`|^)make ([\w-]+)", TEXT, re.MULTILINE)):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pets").mkdir()
    for seed, name in enumerate(["cat.jpg", "dog.jpg"]):
        tiny.picture(seed).save(name)
        tiny.picture(seed).save(Path("pets", name))
    for name, words in FILES.items():
        Path(name).write_text(example_with(words))
    write_video("clip.mp4", frames(0), codec="libx264")
    Path("train.jsonl").write_text("".join(examples("json")))
    Path("pairs.jsonl").write_text(
        '{"image": "cat.jpg", "prompt": "?", "chosen": "a", "rejected": "b"}'
    )


def test_every_example_row_shows_its_images_to_the_model(load):
    model = load("gemma3")
    samples = model.scored_samples("train.jsonl")
    counts = [each.token_ids.count(model.processor.tokenizer.boi_token_id) for each in samples]
    assert counts == [row.count(".jpg") for row in examples("json")]


@pytest.mark.parametrize("example", examples("python"), ids=lambda text: text.split()[1])
def test_each_python_example_runs(folder_of, example):
    names = {}
    for name, family in [(tiny.SMOLVLM, "smolvlm"), (tiny.SMOLVLM2, "smolvlm2")]:
        example = example.replace(name, str(folder_of(family)))
    exec(example, names)
    if "trainer" in names:
        assert names["trainer"].state.global_step == 1
    elif "run" in names:
        assert seewell.load(names["run"]).network.active_peft_config.r in (8, 16)
    elif "features" in names:
        assert names["answer"] and names["features"].kind == "video"
    else:
        assert not names["found"].passed


@pytest.mark.parametrize("message", examples("text"), ids=lambda text: text.split()[0])
def test_a_bad_row_is_reported_in_the_words_shown(command, folder_of, message):
    good, two_parts, _ = examples("json")[-3:]
    Path("train.jsonl").write_text(good * 40 + two_parts.replace(', "dog.jpg"', ""))
    assert command("score", folder_of("smolvlm"), "train.jsonl") == (2, "", message)


def test_every_command_succeeds(command, folder_of):
    model = folder_of("smolvlm")
    names = {"MODEL": model, tiny.SMOLVLM: model, "DATA": "train.jsonl"}
    names["VIDEO_MODEL"] = folder_of("smolvlm2")
    row = {"prompt": [{"role": "user", "content": "<image>What?"}], "images": ["cat.jpg"]}
    row |= {"data_source": "pets", "reward_model": {"ground_truth": "cat"}}
    datasets.Dataset.from_list([row]).to_parquet("train.parquet")
    Path("my_reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return float(ground_truth in solution_str)\n"
    )
    assert len(shell_lines("seewell")) >= 6
    for _, *words in shell_lines("seewell"):
        assert command(*[names.get(word, word) for word in words])[0] == 0, words


@pytest.mark.parametrize("words", shell_lines("torchrun"), ids=lambda words: words[-1])
def test_each_torchrun_line_trains_on_two_processes(folder_of, words):
    launch = parse_args(words[1:])  # Its machines and GPUs are not here, so only read its flags.
    assert launch.module and launch.training_script == "seewell"
    names = {"MODEL": str(folder_of("smolvlm")), "DATA": "train.jsonl"}
    own = [names.get(word, word) for word in launch.training_script_args]
    own[own.index("--out") + 1] = "run"
    results(2, lambda _: main([*own, "--steps=1", "--max-new-tokens=2"]))
    assert seewell.load("run").network.active_peft_config.r == 16
