import pytest

from support.servers.gguf_file import write_gguf


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory, tiny_folder):
    return write_gguf(tiny_folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf")
