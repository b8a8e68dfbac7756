"""A generation as a task of the user's own Celery app. Celery itself is never imported here."""

import time
from collections.abc import Mapping
from typing import Any

from tokenspool.producer.client.sync_client import Client
from tokenspool.producer.run.judging import judged
from tokenspool.producer.run.rows import output_of
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.errors import JobFailed, QueueFull, RedisUnreachable, SetupError
from tokenspool.schemas.pooling import AnyJob, parse_any_job
from tokenspool.schemas.submission import take_options

FIRST_WAIT = 0.5  # Seconds. Each later wait is half as long again, up to `poll`.


class TaskFailed(JobFailed):
    """A `JobFailed` that survives a result backend, which rebuilds an exception from its `args`."""

    def __init__(self, result: Result | Mapping[str, Any]) -> None:
        super().__init__(Result.model_validate(result))
        self._message = self.args[0]
        self.args = (self.result.model_dump(mode="json"),)

    def __str__(self) -> str:
        return str(self._message)

    def __repr__(self) -> str:
        """Celery logs this, and `args` holds the job's text."""
        return f"TaskFailed(id={self.result.id!r}, code={self.code!r})"


def celery_task(
    app: Any,
    url: str,
    model: str,
    *,
    parse_json: bool = False,
    poll: float = 10,
    patience: float = 600,
    **options: Any,
) -> Any:
    """Register a task on `app` that takes a job as a dict, and returns its result as a dict.

    The job goes to the Redis at `url` under the task's own id, so a task that is delivered twice
    generates once. Until the job ends, the task retries itself at most `poll` seconds apart, and
    holds no slot in between. It waits in the same way for room in the queue, and for up to
    `patience` seconds for Redis. Submit options take a prefix, as in `job_priority=`. All other
    `options` go to `app.task`: `name=`, `queue=`.
    """
    if not poll > 0:
        raise SetupError(f"poll is a number of seconds above 0, not {poll}")
    job_options = take_options(options, prefix="job_")
    client = Client(url, model, patience=0)  # Waiting here would hold the slot.

    def finished(job: AnyJob, id: str, first: bool) -> Result | None:
        handle = client.job(id)
        # Only a submit can tell that the id is another job's. Later, it is for a job that was lost.
        if first or (status := handle.status()) == "unknown":
            status = client.submit(job, id=id, **job_options).status()
        # The job is never released, since the task may be delivered again even after it succeeds.
        return _result(client, id) if status == "done" else None

    def generate(task: Any, job: Mapping[str, Any], lost_at: float | None = None) -> dict[str, Any]:
        request, parsed = task.request, parse_any_job(job)
        if request.called_directly or request.is_eager:  # No worker is there to retry it.
            with Client(url, model, patience=patience) as waiting:
                id = waiting.submit(parsed, id=request.id, **job_options).id
                return _as_dict(parsed, _result(waiting, id), parse_json)
        cause: Exception | None = None
        try:
            if result := finished(parsed, request.id, first=not request.retries):
                return _as_dict(parsed, result, parse_json)
        except QueueFull as error:
            cause = error
        except RedisUnreachable as error:
            cause, lost_at = error, lost_at or time.time()
            if time.time() - lost_at >= patience:
                raise
        outage = {"lost_at": lost_at} if isinstance(cause, RedisUnreachable) else {}
        wait = min(FIRST_WAIT * 1.5 ** min(request.retries, 50), poll)
        raise task.retry(args=[job], kwargs=outage, countdown=wait, exc=cause)

    defaults = {
        "name": f"tokenspool.generate.{model}",
        "acks_late": True,  # Running twice is harmless, and so better than not at all.
        "reject_on_worker_lost": True,
        "shared": False,
    }
    return app.task(**defaults | options | {"bind": True, "max_retries": None})(generate)


def _result(client: Client, id: str) -> Result:
    try:
        return client.job(id).result()
    except JobFailed as error:
        return error.result


def _as_dict(job: AnyJob, result: Result, parse_json: bool) -> dict[str, Any]:
    output = judged(job, {"id": result.id, **output_of(job, result)}, parse_json)
    if "error" in output:
        raise TaskFailed(output)
    return output
