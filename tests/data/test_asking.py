"""Pictures and labels as people keep them, with no question in any row."""

import json
from pathlib import Path

import datasets
import pytest

import tiny
from seewell.data.rows import open_rows
from seewell.errors import DataError
from seewell.options import DataOptions

EXPECTED = [("a.jpg", "What?", "cat"), ("b.jpg", "What?", "dog")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*paths):
    for seed, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.picture(seed).save(path)


def read(data, **options):
    rows = open_rows(data, DataOptions(prompt="What?", **options))
    parts = [[p for m in rows[i].messages for p in m.parts] for i in range(len(rows))]
    return [tuple(p if isinstance(p, str) else p.path.name for p in each) for each in parts]


@pytest.mark.parametrize("inside", ["pets", "pets/images"])
@pytest.mark.parametrize(
    "header",
    ["filename,label", "file_name,text", "File Name,Caption", "image,answer", "Pic,Class"],
)
def test_a_table_of_files_and_labels_is_asked_one_question(header, inside):
    save(f"{inside}/a.jpg", f"{inside}/b.jpg")
    Path("pets/labels.csv").write_text(f"{header}\na.jpg,cat\nb.jpg,dog\n")
    assert read("pets") == read("pets/labels.csv") == EXPECTED
    with pytest.raises(DataError, match="--prompt TEXT"):
        open_rows("pets")


def test_a_folder_for_each_class_gives_the_labels_and_a_single_folder_none():
    save("pets/cat/a.jpg", "pets/dog/b.jpg", "pets/.thumbnails/c.jpg", "new/images/a.jpg")
    assert read("pets") == EXPECTED
    assert read("new") == [("a.jpg", "What?")]


def test_nothing_is_guessed_where_two_folders_files_or_labels_could_be_meant():
    save("images/a.jpg", "masks/a.jpg")
    Path("rows.csv").write_text("file,label\na.jpg,cat\n")
    with pytest.raises(DataError, match="does not exist"):
        read("rows.csv")
    Path("rows.csv").write_text("photo,mask,label\nimages/a.jpg,masks/a.jpg,cat\n")
    with pytest.raises(DataError, match="never see"):
        read("rows.csv")
    Path("rows.csv").write_text("photo,caption,label\nimages/a.jpg,A cat.,cat\n")
    assert read("rows.csv") == [("a.jpg", "What?")]
    assert read("rows.csv", columns="completion=label") == EXPECTED[:1]


@pytest.mark.parametrize(
    "rows", ["id,label\n0001,cat", "file,label\n,cat", "file,label\na.dcm,cat"]
)
def test_a_row_with_no_file_is_never_asked(rows):
    Path("rows.csv").write_text(rows)
    with pytest.raises(DataError, match="nothing to ask about"):
        read("rows.csv")


@pytest.mark.parametrize(
    "folders", [("cat/images", "dog/images"), ("Train/cat", "Test/cat"), ("training", "testing")]
)
def test_folders_that_may_be_splits_are_not_taken_for_classes(folders):
    save(*(f"pets/{each}/a.jpg" for each in folders))
    with pytest.raises(DataError, match="splits or classes"):
        read("pets")


def test_a_class_is_answered_by_its_name():
    save("a.jpg", "b.jpg")
    rows = datasets.Dataset.from_dict({"image": ["a.jpg", "b.jpg"], "label": [0, 1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    rows.to_parquet("rows.parquet")
    assert read(rows) == read("rows.parquet") == EXPECTED


def test_a_row_keeps_its_own_question():
    assert read([{"question": "Who?", "answer": "me", "label": "x"}]) == [("Who?", "me")]


def test_generate_names_the_file_of_each_answer(command, folder_of):
    save("new/b.jpg", "new/a.jpg")
    asking = "generate", folder_of("smolvlm"), "new", "--prompt", "What?", "--max-new-tokens", 2
    lines = map(json.loads, command(*asking)[1].splitlines())
    assert [line["files"] for line in lines] == [["new/a.jpg"], ["new/b.jpg"]]
    status, _, error = command(*asking, "--out", "answers.csv")
    assert status == 2 and "answers.jsonl" in error


def test_inspect_says_once_what_is_wrong_with_every_row(command, folder_of):
    save("pets/a.jpg", "pets/b.jpg")
    status, output, error = command("inspect", folder_of("smolvlm"), "pets")
    assert status == 2 and output.count("--prompt TEXT") == 1 and "--skip-bad-rows" not in error


def test_a_files_name_in_a_prompt_is_not_taken_for_text(load):
    save("a.jpg")
    with pytest.raises(DataError, match=r"seewell\.Image\('a\.jpg'\)"):
        load("smolvlm").generate(["a.jpg", "What?"])
