"""Redis URLs, and servers that cannot be used."""

import subprocess

import pytest

from support import standin
from support.failover import sentinel
from support.stack import RedisServer, free_port, wait_until
from tests.delivery.test_command import refusal
from tokenspool import Client, RedisUnreachable, SetupError
from tokenspool.schemas.ledger.address import async_pool, sync_pool


@pytest.mark.parametrize("make", [sync_pool, async_pool])
def test_a_sentinel_url_gives_the_primary_and_the_sentinels_each_their_own_options(make):
    query = "sentinel_username=bob&sentinel_password=b%26b&socket_timeout=7"
    pool = make(f"sentinel://ann:a%2F%40@one,[::1]:7000/my%20main/3?{query}")
    primary = pool.connection_kwargs
    assert pool.service_name == "my main"
    assert [primary[name] for name in ("username", "password", "db", "socket_timeout")] == [
        *("ann", "a/@", 3, 7)
    ]
    sentinels = [each.get_connection_kwargs() for each in pool.sentinel_manager.sentinels]
    assert [
        (each["host"], each["port"], each["username"], each["password"]) for each in sentinels
    ] == [
        ("one", 26379, "bob", "b&b"),
        ("::1", 7000, "bob", "b&b"),
    ]


@pytest.mark.parametrize(
    "url",
    [
        "sentinel://:secret@127.0.0.1:1",
        "sentinel://:secret@127.0.0.1:1,/main",
        "sentinel://:secret@127.0.0.1:port/main",
        "sentinel://:secret@127.0.0.1:1/main/first",
        "sentinel://:secret/x@127.0.0.1:1/main",
        "sentinel://127.0.0.1:1/main?sentinel_password=secret&colour=red",
        "redis://127.0.0.1:1?sentinel_password=secret",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with Client(url) as client, pytest.raises(SetupError, match="sentinel://host") as failure:
        client.overview()
    assert "secret" not in str(failure.value)


def test_a_cluster_is_refused_by_name(tmp_path):
    with RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        server.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        with Client(server.url, "m") as client, pytest.raises(SetupError, match="cluster mode"):
            client.submit({"prompt": "a"})
        assert "cluster mode" in refusal("--model", "m", "--redis", server.url)


def test_sentinel_works_over_tls_with_passwords_and_names_what_is_wrong(tmp_path, start_worker):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=redis"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    tls = {"tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": certificate}
    tls |= {"tls-auth-clients": "no", "tls-replication": "yes"}
    redis_port, port = free_port(), free_port()
    flags = [word for name, value in tls.items() for word in (f"--{name}", value)]
    lines = [f"{name} {value}" for name, value in tls.items()]
    lines += ["port 0", f"tls-port {port}", "requirepass outer"]
    trust = f"ssl_ca_certs={certificate}"
    url = f"sentinels://ann:inner@127.0.0.1:{port}/main?sentinel_password=outer&{trust}"

    def failure_of(url):
        with Client(url) as client:
            try:
                client.ping()
            except (RedisUnreachable, SetupError) as error:
                return str(error)

    with (
        RedisServer(tmp_path, *flags, "--tls-port", redis_port) as server,
        sentinel(tmp_path, redis_port, *lines),
    ):
        server.redis.execute_command("ACL", "SETUSER", "ann", "on", ">inner", "~*", "&*", "+@all")
        wait_until(lambda: failure_of(url) is None)
        start_worker(on=server, redis=url)
        with Client(url, "m") as client:
            assert client.submit({"prompt": "a", "seed": 1}).result().text == standin.text(1, 16)
        for right, wrong, cause in [
            ("/main", "/other", "no sentinel knows"),
            ("=outer", "=outer2", "sentinel_password"),
            (":inner", ":inner2", "password"),
            ("@127.0.0.1", "@localhost", "no sentinel knows"),  # Not the certificate's name.
        ]:
            message = failure_of(url.replace(right, wrong))
            assert (cause in message, "inner" in message, "outer" in message) == (
                True,
                False,
                False,
            )
        assert "sentinel://" in failure_of(f"rediss://:outer@127.0.0.1:{port}?{trust}")
