"""A Redis primary with a replica, and two ways for programs to follow a failover."""

import contextlib
import subprocess
import time
from pathlib import Path

from redis import Redis, RedisError

from support.network import Proxy
from support.stack import RedisServer, free_port, wait_until


class Pair(contextlib.ExitStack):
    """Programs use `url`. `folder`, `redis` and `overview` are the primary's, for a `Worker`."""

    def __init__(self, folder, *options):
        super().__init__()
        self.folder = Path(folder)
        options = *options, "--repl-diskless-sync-delay", 0
        self.primary = self.enter_context(RedisServer(self.folder / "a", *options))
        self.replica = self.enter_context(RedisServer(self.folder / "b", *options))
        self.replica.redis.replicaof("127.0.0.1", self.primary.port)
        self._wait_for_replica()

    @property
    def redis(self):
        return self.primary.redis

    def overview(self):
        return self.primary.overview()

    def refuse_writes(self, seconds):
        """Redis answers NOREPLICAS meanwhile."""
        self.redis.config_set("min-replicas-to-write", 2)
        time.sleep(seconds)
        self.redis.config_set("min-replicas-to-write", 0)

    def _wait_for_replica(self):
        wait_until(
            lambda: self.redis.info("replication").get("slave0", {}).get("state") == "online"
        )

    def _swap(self):
        wait_until(lambda: self.replica.redis.info("replication")["role"] == "master")
        self.primary, self.replica = self.replica, self.primary


class MovingAddress(Pair):
    """As managed services have it: one address follows the primary."""

    def __init__(self, folder, *options):
        super().__init__(folder, *options)
        self.proxy = self.enter_context(Proxy(self.primary.port))
        self.url = self.proxy.url

    def fail_over(self):
        """Connections to the old primary stay open, and now lead to a replica."""
        self._wait_for_replica()
        self.redis.execute_command("FAILOVER")
        self._swap()
        self.proxy.port = self.primary.port

    def restore_dump(self, meanwhile):
        """Redis is killed after `meanwhile()`, and comes back as it was before."""
        wait_until(lambda: not self.redis.info("persistence")["rdb_bgsave_in_progress"])
        self.redis.save()
        dump = (file := self.primary.folder / "dump.rdb").read_bytes()
        meanwhile()
        self.primary.stop()
        file.write_bytes(dump)
        self.primary.start()

    def promote_lagging_replica(self, meanwhile):
        """The replica gets none of the writes of `meanwhile()`, and then takes over."""
        self._wait_for_replica()
        self.replica.redis.replicaof("NO", "ONE")
        meanwhile()
        self.primary.stop()
        self._swap()
        self.proxy.port = self.primary.port
        self.replica.start("--replicaof", "127.0.0.1", str(self.primary.port))


class WithSentinel(Pair):
    """The URL names a dead sentinel first, and the live one wants a password."""

    def __init__(self, folder, *options):
        super().__init__(folder, *options)
        port = free_port()
        settings = [f"port {port}", "requirepass s3cret"]
        self._sentinel = self.enter_context(Redis("127.0.0.1", port, password="s3cret", protocol=2))
        self.enter_context(sentinel(self.folder, self.primary.port, *settings))
        self._wait_for_sentinel()
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"
        self.url = f"sentinel://{hosts}/main?sentinel_password=s3cret"

    def _wait_for_sentinel(self):
        def knows_the_replica():
            with contextlib.suppress(RedisError):
                replicas = self._sentinel.sentinel_slaves("main")
                return [each["port"] for each in replicas if each["flags"] == "slave"] == [
                    self.replica.port
                ]

        wait_until(knows_the_replica)

    def fail_over(self):
        """The primary is killed, once the replica has all its writes. It returns as the replica."""
        self._wait_for_replica()
        self._wait_for_sentinel()
        self.redis.client_pause(60_000, all=False)
        offset = self.redis.info("replication")["master_repl_offset"]
        wait_until(lambda: self.replica.redis.info("replication")["slave_repl_offset"] >= offset)
        self.primary.stop()
        # Sentinel closes every client's connection to the replica that it promotes, so only the
        # sentinel can be asked until that is over.
        wait_until(lambda: self._sentinel.sentinel_masters()["main"]["port"] == self.replica.port)
        self._swap()
        self.replica.start("--replicaof", "127.0.0.1", str(self.primary.port))


@contextlib.contextmanager
def sentinel(folder, primary_port, *settings):
    """One sentinel, which knows the primary as "main" and decides by itself."""
    lines = ["bind 127.0.0.1", f"dir {folder}", "logfile sentinel.log", *settings]
    lines += [f"sentinel monitor main 127.0.0.1 {primary_port} 1"]
    lines += ["sentinel down-after-milliseconds main 2000", "sentinel failover-timeout main 5000"]
    (file := folder / "sentinel.conf").write_text("\n".join(lines))
    with subprocess.Popen(["redis-server", file, "--sentinel"]) as process:
        try:
            yield
        finally:
            process.kill()
