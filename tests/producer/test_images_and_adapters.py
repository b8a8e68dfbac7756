"""`run --image-column`, `generate --image`, and a run that keeps to one version of an adapter."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.seeing import data_url, picture, pixel_bomb, saved, user
from tests.producer.support import read_rows, write_rows

GREEDY = "--temperature", 0, "--max-tokens", 4
ASKING = "--image-column", "photo", "--template", "What is this?", *GREEDY


@pytest.fixture
def ask(cli, seeing_stack):
    fleet = "--redis", seeing_stack.url, "--model", "seeing"
    return lambda command, *arguments: cli(command, *fleet, *arguments)


@pytest.fixture
def expected(seeing_stack):
    return lambda *seeds: seeing_stack.peer.text([user(*map(picture, seeds), "What is this?")], 4)


def test_paths_are_from_the_input_file_and_a_bad_image_fails_its_own_row(
    ask, expected, seeing_stack
):
    (folder := Path("data", "my photos")).mkdir(parents=True)
    files = {
        "é.png": saved(picture(1)),
        "cut.png": saved(picture(2))[:900],
        "bomb.png": pixel_bomb(),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    cells = {
        "my photos/é.png": None,
        "my photos/cut.png": "truncated",
        "my photos/bomb.png": "too large",
        f"http://127.0.0.1:{seeing_stack.server.port}/a.png": "no URL is fetched",
        "my photos/gone.png": "No such file",
        "my photos": "not a file",
        "": "is empty",
        "my photos\\é.png ": None,
    }
    lines = "".join(f"{index},{cell}\n" for index, cell in enumerate(cells))
    Path("data/rows.csv").write_text(f"id,Photo\n{lines}", "utf-8-sig")
    outcome = ask("run", "data/rows.csv", *ASKING)
    assert outcome.status == 1
    for row, named in zip(outcome.lines, cells.values(), strict=True):
        assert named in row["error"]["message"] if named else row["text"] == expected(1)


@pytest.mark.parametrize(
    ("cell", "seeds"),
    [
        (lambda: saved(picture(1)), [1]),
        (lambda: {"bytes": saved(picture(2)), "path": "unused.png"}, [2]),
        (lambda: [saved(picture(1)), saved(picture(2))], [1, 2]),
        (lambda: data_url(picture(3)), [3]),
    ],
)
def test_a_table_may_hold_the_images_themselves(ask, expected, cell, seeds):
    pq.write_table(pa.table({"photo": [cell()]}), "rows.parquet")
    [row] = ask("run", "rows.parquet", *ASKING).lines
    assert row["text"] == expected(*seeds)
    assert len(str(row)) < 500, "the image is not copied to the results"


def test_a_column_that_is_not_there_is_named_before_any_job(ask):
    Path("rows.csv").write_text("picture\na.png\n")
    outcome = ask("run", "rows.csv", *ASKING)
    assert (outcome.status, "the columns are 'picture'" in outcome.stderr) == (2, True)


def test_generate_shows_the_model_its_images(ask, expected):
    for seed in 1, 2:
        picture(seed).save(f"{seed}.png")
    outcome = ask("generate", "What is this?", "--image", "1.png", "--image", "2.png", *GREEDY)
    assert outcome.stdout.rstrip("\n") == expected(1, 2)


def test_a_run_does_not_go_on_with_another_version_of_its_adapter(ask, seeing_stack):
    folder = shutil.copytree(seeing_stack.adapters / "team:a", seeing_stack.adapters / "trained")
    rows = [{"prompt": each, "adapter": "trained"} for each in "ab"]
    write_rows("rows.jsonl", rows[:1])
    command = "run", "rows.jsonl", "--output", "out.jsonl", *GREEDY
    assert ask(*command).status == 0
    write_rows("rows.jsonl", rows)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 6', '"lora_alpha": 7'))
    outcome = ask(*command)
    assert (outcome.status, "of the adapter 'trained'" in outcome.stderr) == (2, True)
    assert len(read_rows("out.jsonl")) == 1
