"""The routes under /v1/files, through the official `openai` client."""

import http.client
import random

import openai
import pytest
from openai.types import FileDeleted, FileObject

from support.batches import upload
from support.gateway import Gateway
from support.stack import RedisServer, wait_until
from tests.gateway.shapes import check, check_error

MIB = 2**20


@pytest.fixture(scope="module")
def small_gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    limits = {"max_file_bytes": MIB, "max_stored_bytes": 2 * MIB, "file_retention": 7200}
    with RedisServer(folder) as server, Gateway(folder, redis=server.url, **limits) as gateway:
        yield gateway, server.redis


@pytest.fixture
def redis(small_gateway):
    small_gateway[1].flushall()
    return small_gateway[1]


@pytest.fixture
def small(small_gateway, redis):
    return small_gateway[0]


@pytest.mark.parametrize("size", [0, 1, MIB // 4, MIB])
def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(small, redis, size):
    files, content = small.openai.files, random.Random(size).randbytes(size)
    file = files.create(file=("<b>naïve 🦜.jsonl", content), purpose="batch")
    check(FileObject, file.to_dict())
    assert (file.filename, file.bytes, file.purpose) == ("<b>naïve 🦜.jsonl", size, "batch")
    assert file.expires_at - file.created_at == pytest.approx(7200, abs=60)
    assert files.wait_for_processing(file.id) == file
    download = files.content(file.id)
    assert download.content == content
    assert download.response.headers["content-disposition"].startswith("attachment")

    assert check(FileDeleted, files.delete(file.id).to_dict())["deleted"]
    for route in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError) as failure:
            route(file.id)
        assert check_error(failure.value.response)["code"] == "file_not_found"
    wait_until(lambda: not redis.keys(), timeout=30)


def test_a_list_goes_on_after_a_file_that_was_deleted_meanwhile(small):
    files, ids = small.openai.files, [upload(small, b"{}").id for _ in range(7)]
    assert [file.id for file in files.list(order="asc", limit=3)] == ids
    assert [file.id for file in files.list(after=ids[2], purpose="batch")] == [ids[1], ids[0]]
    assert files.list(purpose="batch_output").data == []
    assert [files.delete(file.id).id for file in files.list(limit=2)] == ids[::-1]
    assert files.list().data == []


def test_a_caller_can_shorten_the_retention_and_nothing_outlasts_it(small, redis):
    longer = upload(small, b"{}", expires_after={"anchor": "created_at", "seconds": 10**6})
    assert longer.expires_at <= longer.created_at + 7260
    small.openai.files.delete(longer.id)
    upload(small, b"{}", expires_after={"anchor": "created_at", "seconds": 1})
    wait_until(lambda: not redis.keys(), timeout=30)
    assert small.openai.files.list().data == []


def test_a_file_past_the_limit_is_refused_before_it_is_read(small, redis):
    with pytest.raises(openai.APIStatusError, match="--max-file-bytes") as failure:
        upload(small, bytes(MIB + 1))
    assert failure.value.status_code == 413
    connection = http.client.HTTPConnection("127.0.0.1", small.port, timeout=120)
    headers = {"Content-Length": 2**40, "Content-Type": "multipart/form-data; boundary=b"}
    connection.request("POST", "/v1/files", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()
    assert not redis.keys()


def test_files_take_no_more_of_redis_than_they_may(small):
    first, _ = upload(small, bytes(MIB)), upload(small, bytes(MIB))
    with pytest.raises(openai.APIStatusError, match="--max-stored-bytes") as failure:
        upload(small, b"1")
    assert check_error(failure.value.response)["code"] == "storage_full"
    small.openai.files.delete(first.id)
    assert upload(small, bytes(MIB)).bytes == MIB


def test_a_full_redis_takes_no_file_and_lets_one_be_read_and_deleted(small, redis):
    file = upload(small, b"kept")
    redis.config_set("maxmemory", 1)
    try:
        with pytest.raises(openai.RateLimitError, match="out of memory"):
            upload(small, b"{}")
        assert small.openai.files.content(file.id).content == b"kept"
        assert small.openai.files.delete(file.id).deleted
    finally:
        redis.config_set("maxmemory", 0)


def test_a_file_of_a_later_format_is_neither_shown_nor_touched(small, redis):
    file = upload(small, b"{}")
    redis.hset(f"tokenspool:file:{file.id}", "format", 3)
    assert small.openai.files.list().data == []
    with pytest.raises(openai.NotFoundError):
        small.openai.files.delete(file.id)
    assert redis.exists(f"tokenspool:content:{file.id}")


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"json": {"purpose": "batch"}}, "multipart/form-data"),
        ({"files": {"file": b"{}"}}, '"purpose"'),
        ({"files": {"file": b"{}"}, "data": {"purpose": "fine-tune"}}, "'batch'"),
        ({"files": {"other": b"{}"}, "data": {"purpose": "batch"}}, '"file"'),
        (
            {"files": {"file": b"{}"}, "data": {"purpose": "batch", "expires_after[seconds]": "x"}},
            '"expires_after"',
        ),
        (
            {
                "content": b"nonsense",
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
            },
            "cannot be read",
        ),
    ],
)
def test_a_bad_upload_gets_a_400_that_names_the_cause(small, redis, sent, cause):
    response = small.http.post("/v1/files", **sent)
    assert response.status_code == 400
    assert cause in check_error(response)["message"]
    assert not redis.keys()
