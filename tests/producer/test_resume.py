"""The same command again: after a kill, a full disk, or an edit."""

import json
import random
import resource
import shutil
import signal
from pathlib import Path

import pyarrow.parquet
import pytest

from support import standin
from support.checkpoints import tiny_model
from support.stack import wait_until
from tests.producer.support import endings, job_ids, queued, read_rows, spawn, write_rows

ROWS = [{"prompt": f"Row {n}", "max_tokens": 3, "seed": n} for n in range(6)]
# Without a seed, a row that ran twice would show it.
UNSEEDED = [{"prompt": f"Row {n}", "max_tokens": 4} for n in range(6)]
RESULTS, JOURNAL = Path("out.jsonl"), Path("out.jsonl.journal")


@pytest.fixture
def resume(run_tiny):
    def run(rows=None, *flags):
        if rows is not None:
            write_rows("jobs.jsonl", rows)
        return run_tiny("jobs.jsonl", "-o", RESULTS, *flags)

    return run


def texts():
    return [line["text"] for line in read_rows(RESULTS)]


def journal_size(results):
    journal = Path(f"{results}.journal")
    return journal.stat().st_size if journal.exists() else 0


def kill_once_the_journal_passes(size, command, results):
    size, process = max(size, journal_size(results)), spawn(*command, results)
    wait_until(lambda: journal_size(results) > size or process.poll() is not None, interval=0.001)
    process.kill()
    _, stderr = process.communicate()
    assert process.returncode == -signal.SIGKILL, stderr


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_run_killed_three_times_gives_the_same_file_and_generates_each_row_once(
    cli, server, start_worker, suffix
):
    calm, results = Path(f"calm{suffix}"), Path(f"out{suffix}")
    start_worker(server, max_jobs=16, step_seconds=0.002)
    draw = random.Random(6)
    rows = [{"prompt": "a", "seed": n, "max_tokens": draw.randint(1, 30)} for n in range(400)]
    write_rows("jobs.jsonl", rows)
    command = "run", "jobs.jsonl", "--redis", server.url, "--model", "fast", "--window", 32, "-o"
    assert cli(*command, calm).status == 0
    assert endings(server) == len(rows)

    whole = journal_size(calm)
    for point in sorted(draw.uniform(0.05, 0.7) * whole for _ in range(3)):
        kill_once_the_journal_passes(point, command, results)
        assert results.exists() == (suffix == ".jsonl")
    assert cli(*command, results).status == 0

    assert results.read_bytes() == calm.read_bytes()
    found = (
        texts() if suffix == ".jsonl" else pyarrow.parquet.read_table(results)["text"].to_pylist()
    )
    assert found == [standin.text(row["seed"], row["max_tokens"]) for row in rows]
    assert endings(server) == 2 * len(rows)
    assert not job_ids(server.redis)


def test_after_ctrl_c_the_jobs_in_flight_are_found_again(cli, server, start_worker):
    write_rows("jobs.jsonl", ROWS)
    command = "run", "jobs.jsonl", "-o", RESULTS, "--redis", server.url, "--model", "fast"
    process = spawn(*command)
    wait_until(lambda: queued(server) == len(ROWS))
    assert "another run is using" in cli(*command).stderr
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, "The same command resumes" in stderr) == (130, True)
    start_worker(server)
    wait_until(lambda: queued(server) == 0)
    assert cli(*command).status == 0
    assert endings(server) == len(ROWS)


def test_rows_that_redis_lost_are_submitted_again(cli, server, start_worker):
    write_rows("jobs.jsonl", ROWS)
    process = spawn("run", "jobs.jsonl", "-o", RESULTS, "--redis", server.url, "--model", "fast")
    wait_until(lambda: queued(server) == len(ROWS))
    server.stop()
    server.start()
    start_worker(server)
    process.communicate(timeout=120)
    assert texts() == [standin.text(row["seed"], 3) for row in ROWS]


def test_a_full_disk_stops_the_run_with_one_line_and_loses_nothing(cli, server, start_worker):
    start_worker(server)
    write_rows("jobs.jsonl", [{"prompt": "a", "seed": n} for n in range(100)])
    command = "run", "jobs.jsonl", "-o", RESULTS, "--redis", server.url, "--model", "fast"
    process = spawn(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr.count("\n")) == (2, 1)
    assert "cannot write out.jsonl" in stderr
    assert cli(*command).status == 0
    assert texts() == [standin.text(n, 16) for n in range(100)]
    assert endings(server) == 100


def test_half_written_lines_are_repaired(resume):
    resume(ROWS)
    whole = RESULTS.read_bytes()
    lines = JOURNAL.read_bytes().splitlines(keepends=True)
    last = max(index for index, line in enumerate(lines) if b'"answer"' in line)
    # The first line's note is on the disk before that line is, even if the first row ends last.
    head = [line for line in lines[last:] if line.startswith(b'{"head"')]
    JOURNAL.write_bytes(b"".join([*lines[:last], *head, lines[last][:60]]))
    RESULTS.write_bytes(whole[:-25])
    assert "5 were in the journal; 1 ran" in resume().stderr
    assert RESULTS.read_bytes() == whole
    assert all(json.loads(line) for line in JOURNAL.read_bytes().splitlines())


def test_only_edited_and_added_rows_run_again(resume):
    resume(UNSEEDED)
    before = texts()
    new, edited = {"prompt": "New", "max_tokens": 4}, {"prompt": "Edited", "max_tokens": 4}
    outcome = resume([new, UNSEEDED[0] | {"meta": "label"}, edited, *UNSEEDED[2:5]])
    assert "4 were in the journal; 2 ran" in outcome.stderr
    after = texts()
    assert [after[1], *after[3:]] == [before[0], *before[2:5]]
    assert after[2] != before[1]
    assert [line["id"] for line in read_rows(RESULTS)] == [1, 2, 3, 4, 5, 6]
    assert read_rows(RESULTS)[1]["meta"] == "label"


def test_old_answers_are_read_while_new_ones_are_written(cli, fast_stack):
    rows = [{"prompt": "a", "seed": n, "max_tokens": 1 + n % 3} for n in range(300)]
    fleet = "--redis", fast_stack.url, "--model", "fast", "--window", 4
    for some in (rows[::2], rows):
        write_rows("jobs.jsonl", some)
        assert cli("run", "jobs.jsonl", "-o", RESULTS, *fleet).status == 0
    assert texts() == [standin.text(row["seed"], row["max_tokens"]) for row in rows]


def test_a_changed_flag_runs_the_rows_that_it_changes(resume):
    resume([*ROWS[:2], ROWS[2] | {"temperature": 1.5}])
    assert "1 were in the journal; 2 ran" in resume(None, "--temperature", 0).stderr


def test_a_finished_run_needs_no_worker_and_a_shortened_input_shortens_it(resume, cli, server):
    resume(UNSEEDED)
    before = texts()
    write_rows("jobs.jsonl", UNSEEDED[:4])
    idle = "--redis", server.url
    assert cli("run", "jobs.jsonl", "-o", RESULTS, "--model", "tiny", *idle).status == 0
    assert texts() == before[:4]


def test_failed_rows_run_again_only_with_retry_failed(resume):
    rows = [*ROWS[:2], {"prompt": "word " * 3000}]
    assert resume(rows).status == 1
    again = resume()
    assert (again.status, "3 were in the journal" in again.stderr) == (1, True)
    assert "2 were in the journal; 1 ran" in resume(None, "--retry-failed").stderr


def test_deleting_finished_results_starts_over(resume):
    resume(UNSEEDED)
    before = texts()
    RESULTS.unlink()
    resume()
    assert not set(texts()) & set(before)


@pytest.mark.parametrize("path", [RESULTS, JOURNAL])
def test_an_unrelated_file_is_never_overwritten(resume, path):
    path.write_text('{"id": 1, "thesis": "my only copy"}\n')
    outcome = resume(ROWS)
    assert (outcome.status, str(path) in outcome.stderr) == (2, True)
    assert path.read_text() == '{"id": 1, "thesis": "my only copy"}\n'
    assert sorted(Path().iterdir()) == [Path("jobs.jsonl"), path]


def test_a_file_put_in_the_place_of_results_is_never_overwritten(resume):
    resume(ROWS)
    RESULTS.write_text("my only copy\n")
    assert (resume().status, RESULTS.read_text()) == (2, "my only copy\n")


def test_another_input_is_refused_but_a_renamed_one_resumes(resume, run_tiny):
    resume(UNSEEDED)
    before = RESULTS.read_bytes()
    write_rows("other.jsonl", ROWS)
    outcome = run_tiny("other.jsonl", "-o", RESULTS)
    assert (outcome.status, "results for jobs.jsonl" in outcome.stderr) == (2, True)
    assert run_tiny(shutil.move("jobs.jsonl", "renamed.jsonl"), "-o", RESULTS).status == 0
    assert RESULTS.read_bytes() == before


def test_another_model_s_results_are_never_mixed_in(resume):
    resume(ROWS[:3])
    before = RESULTS.read_bytes()
    outcome = resume(ROWS, "--model", "other")
    assert (outcome.status, "results of 'tiny', not of 'other'" in outcome.stderr) == (2, True)

    # As if the first three rows had been run on other weights of the same name.
    JOURNAL.write_text(JOURNAL.read_text().replace('"fingerprint":"', '"fingerprint":"0'))
    outcome = resume(ROWS)
    assert (outcome.status, "but a worker has" in outcome.stderr) == (2, True)
    assert RESULTS.read_bytes() == before


def test_a_run_that_began_in_another_dtype_is_told_the_flag_that_resumes_it(resume):
    resume(ROWS[:3])
    JOURNAL.write_text(JOURNAL.read_text().replace('"dtype":"float32"', '"dtype":"bfloat16"'))
    outcome = resume(ROWS)
    assert (outcome.status, "--dtype bfloat16, it resumes them" in outcome.stderr) == (2, True)


def test_a_journal_from_a_later_release_is_refused(resume):
    JOURNAL.write_text('{"tokenspool_journal":3,"run":"x"}\n')
    assert "newer tokenspool" in resume(ROWS).stderr


def test_the_journal_is_as_private_as_the_results(cli, fast_stack, tmp_path):
    write_rows("jobs.jsonl", ROWS)
    command = "run", "jobs.jsonl", "-o", "out.jsonl", "--redis", fast_stack.url, "--model", "fast"
    journal = tmp_path / "out.jsonl.journal"
    cli(*command)
    assert journal.stat().st_mode & 0o777 == 0o600
    for mode in 0o660, 0o600:
        (tmp_path / "out.jsonl").chmod(mode)
        cli(*command)
        assert journal.stat().st_mode & 0o777 == mode


def test_a_finished_run_is_refused_once_the_name_stands_for_other_weights(cli, tiny_folder):
    model = shutil.copytree(tiny_folder, "model")
    write_rows("jobs.jsonl", ROWS[:1])
    command = "run", "jobs.jsonl", "-o", RESULTS, "--model", model, "--threads", 1
    assert cli(*command).status == 0
    before = RESULTS.read_bytes()
    tiny_model(model, num_hidden_layers=1)
    outcome = cli(*command)
    assert (outcome.status, "but a worker has" in outcome.stderr) == (2, True)
    assert RESULTS.read_bytes() == before


def test_a_dtype_or_a_revision_that_the_workers_lack_is_refused(resume):
    assert resume(ROWS, "--dtype", "float32").status == 0
    for flags in ["--dtype", "bfloat16"], ["--revision", "v2"], ["--quantize", "int8"]:
        outcome = resume(ROWS, *flags)
        assert (outcome.status, "workers that all have it" in outcome.stderr) == (2, True)


def test_sigterm_gives_the_summary_as_ctrl_c_does(cli, server):
    write_rows("jobs.jsonl", ROWS)
    process = spawn("run", "jobs.jsonl", "--redis", server.url, "--model", "fast")
    wait_until(lambda: queued(server) == len(ROWS))
    process.terminate()
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, "Interrupted: 0 of 6 rows" in stderr) == (130, True)
    assert not job_ids(server.redis)
