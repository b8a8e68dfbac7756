from support.checkpoints import with_tools
from support.servers.chaos import FAULTS, run
from support.servers.real import LlamaServer


def test_no_job_is_lost_or_spoilt_as_workers_and_their_server_die(tmp_path, tiny_folder, tiny_gguf):
    """`benchmarks.servers.chaos` is the long form, on real weights and on either server."""
    model = with_tools(tmp_path / "model", tiny_folder)
    with LlamaServer(tmp_path, tiny_gguf, *LlamaServer.EXACT, slots=8, context=2048) as server:
        size = {"seed": 0, "count": 48, "rounds": 1, "max_tokens": 120}
        report = run(tmp_path, server, model, "tiny", **size, max_jobs=4, lease=2, step_timeout=4)
    assert report["streams struck"].keys() >= {*FAULTS}
