"""What one caller may see and do. auth.py finds it for each request, and every route goes by it."""

import hmac
from dataclasses import dataclass, field, replace

from fastapi import Request

from tokenspool.producer.openai.request import J, Translation
from tokenspool.producer.openai.targets import Target
from tokenspool.schemas.errors import ApiError, InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.schemas.submission import MAX_NAME_BYTES, SubmitOptions, is_name
from tokenspool.schemas.tenants import Limits


@dataclass(frozen=True, slots=True)
class Access:
    """By default that of an admin with no tenant, as with `--api-key` or on a keyless gateway."""

    tenant: str | None = None
    admin: bool = True
    limits: Limits = field(default_factory=lambda: Limits(priority="high"))
    key_id: str | None = None
    signing_key: str | None = field(default=None, repr=False)

    @property
    def owner(self) -> str | None:
        """The tenant to whose work it is confined, unless it may see all."""
        return None if self.admin else self.tenant

    def require_admin(self) -> None:
        if not self.admin:
            raise ApiError("this route needs an admin's key", "forbidden")

    def may_use(self, target: Target) -> bool:
        return target.is_among(self.limits.models)

    def whose(self, asked: str | None) -> str | None:
        """The tenant that a request means, if it names the tenant `asked`."""
        if not self.admin and asked not in (None, self.tenant):
            raise ApiError("only an admin's key may name another tenant", "forbidden", "tenant")
        return asked or self.owner

    def options(self, given: SubmitOptions) -> SubmitOptions:
        """The ledger then holds the job to its tenant's limits."""
        options = given.copy()
        if tenant := self.whose(given.get("tenant")) or self.tenant:
            options["tenant"] = tenant
        return options

    def admit(self, request: Translation[J]) -> Translation[J]:
        """The request as this caller's. Admitting it again changes nothing."""
        if len(request.jobs) > (most := self.limits.max_jobs or len(request.jobs)):
            message = (
                f"the request is {len(request.jobs)} jobs, and this key may have {most} at once"
            )
            raise ApiError(message, "forbidden")
        options, highest = self.options(request.options), self.limits.priority
        only_tokenizes = all(isinstance(job, Job) and job.only_tokenizes for job in request.jobs)
        if only_tokenizes or (highest == "low" and "priority" not in options):
            options["priority"] = highest  # The answer may name it.
        return replace(request, options=options)

    def scoped(self, name: str, field: str) -> str:
        """A job's id or a NOTIFY name as Redis has it. Tenants may choose the same ones."""
        if not is_name(scoped := self._prefix + name):
            limit = MAX_NAME_BYTES - len(self._prefix)
            raise InvalidJob.about(field, f"takes at most {limit:,} bytes with this key")
        return scoped

    def stored_ids(self, id: str) -> list[str]:
        """Where a job of this id may be. Only the ids that a tenant chose itself are scoped."""
        return [self._prefix + id, id]

    def unscoped(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def token(self, path: str) -> str | None:
        """It stands for the key, on this one path."""
        if self.signing_key is None:
            return None
        signature = hmac.new(self.signing_key.encode(), path.encode(), "sha256").hexdigest()
        return f"{self.key_id}.{signature}" if self.key_id else signature

    @property
    def _prefix(self) -> str:
        return f"@{self.owner}:" if self.owner else ""


def access_of(http: Request) -> Access:
    access: Access = http.scope["access"]
    return access
