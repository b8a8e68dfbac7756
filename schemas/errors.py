"""Every exception that tokenspool raises on purpose."""

from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tokenspool.schemas.chunk import Result


class TokenspoolError(Exception):
    """The base of all the others. Its message is one line, fit to show to a user."""


class SetupError(TokenspoolError):
    """Nothing can run: a model, a device, a program or a file is missing or unusable."""


class LedgerError(SetupError):
    """A call failed inside Redis: a bug of ours, or somebody has overwritten one of our keys."""


class InvalidJob(TokenspoolError, ValueError):
    """A job that cannot be accepted. `code` is what its error chunk carries.

    `field` is the job field or submit option at fault, if a single one is.
    """

    retry_after = 1  # Seconds, for a refusal over HTTP that passes by itself.

    def __init__(self, message: str, code: str = "invalid_job", field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field

    @classmethod
    def about(cls, field: str, complaint: str, index: int | None = None) -> Self:
        """As in: "messages"[2] needs a role."""
        place = f'"{field:.64}"' + ("" if index is None else f"[{index}]")
        return cls(f"{place} {complaint}", field=field[:64])


class JobFailed(TokenspoolError):
    """The job ended with an error. `result` holds what it had produced by then."""

    def __init__(self, result: "Result") -> None:
        assert result.error is not None
        super().__init__(f"job {result.id!r} failed: {result.error.code}: {result.error.message}")
        self.result = result
        self.code = result.error.code

    def __reduce__(self) -> tuple[type["JobFailed"], tuple["Result"]]:
        """Or raising it in a `multiprocessing` pool would hang the pool."""
        return type(self), (self.result,)


class ApiError(InvalidJob):
    """A request over HTTP, or a line of a Batch, that gets an error for an answer."""


class JobConflict(TokenspoolError):
    """The id belongs to another job: other bytes, or another model."""


class QueueFull(TokenspoolError):
    """The job was not accepted, and may be once the queue has drained a little."""


class RedisFull(QueueFull):
    """Redis is at `maxmemory`. An earlier send of the same job may have been accepted."""


class QuotaExceeded(QueueFull):
    """The job's tenant is at one of its limits. There may be room in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RedisUnreachable(TokenspoolError, ConnectionError):
    """Redis never answered, refused the password, or stayed away past the client's patience."""


class UnknownJob(TokenspoolError, LookupError):
    """Redis has no job with this id."""


class OutputChanged(UnknownJob):
    """Redis lost chunks that a stream had given, and the job then made other ones."""


class JobTimeout(TokenspoolError, TimeoutError):
    """A wait ran out, and the job goes on. `status` is None if Redis did not answer."""

    def __init__(self, message: str, status: str | None = None) -> None:
        super().__init__(message)
        self.status = status


def first_line(error: Exception) -> str:
    """Another library's error, cut down to fit in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
