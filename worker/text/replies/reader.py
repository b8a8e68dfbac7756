"""What a job with tools or reasoning needs: a reader for its reply, a grammar, and a budget."""

import copy
import hashlib
import json
import logging
from functools import cached_property, partial
from typing import Any, NamedTuple

from tokenspool.schemas.errors import InvalidJob, first_line
from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.job import Job
from tokenspool.schemas.tools import Offer
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.replies.calls import Call, short_id
from tokenspool.worker.text.replies.effort import budget_of
from tokenspool.worker.text.replies.reply import ALL, Reply
from tokenspool.worker.text.replies.scanner import Region, Scanner
from tokenspool.worker.text.replies.syntaxes import Syntax, built_in_syntax

log = logging.getLogger(__name__)

UNKNOWN_CALLS = (
    '"tools" cannot be used: how this model writes a call is not known.'
    " Start its worker with --response-template FILE"
)


class Reading(NamedTuple):
    """How one job's reply is read."""

    syntax: Syntax
    offer: Offer
    scanner: Scanner  # At the start of the reply. Whoever feeds it takes a copy.
    endings: frozenset[int]  # The tokens that end the turn.
    budget: int | None
    enforced_by: str | None  # The field that calls for a grammar, if one does.
    format: int

    def reply(self, job: Job, prompt: list[int], seed: int, skipped: list[str]) -> Reply:
        keys = {"tool_calls"} if job.tools else set()
        keys |= {"tool_call_deltas"}.intersection(job.include)
        if job.wants_reasoning and self.syntax.has("reasoning"):
            keys.add("reasoning")
        # A constraint may ask for whitespace of its own, after what its grammar puts there.
        thinking = self.syntax.thinking
        gap = ALL if not job.constraint else len(thinking.gap) if thinking else 0
        call_id = partial(self._call_id, prompt, seed if job.temperature else 0)
        return Reply(job, copy.copy(self.scanner), call_id, skipped, keys, gap)

    def _call_id(self, prompt: list[int], seed: int, index: int, call: Call) -> str:
        """The same for every worker of the job, and different in each turn of a conversation.

        It cannot depend on the arguments, since a call that is streamed needs its id before them.
        """
        if self.format != FIRST_FORMAT:
            call = call._replace(arguments="")
        text = json.dumps([prompt, seed, index, call])
        if self.syntax.family in ("mistral", "mistral_array"):
            return short_id(text)
        return "call_" + hashlib.sha256(text.encode()).hexdigest()[:24]


class ReplyReader:
    def __init__(
        self, tokenizer: Any, pieces: Pieces, response_template: dict[str, Any] | None
    ) -> None:
        """`response_template` is the operator's. It replaces the checkpoint's own and ours."""
        templates = tokenizer.chat_template or ""
        self._template = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._pieces, self._added = pieces, tokenizer.get_added_vocab()
        self._enforcing = self._syntax = built_in_syntax(self._template)
        # Gemma's own does not say where its strings end, nor can it read a call as it is written.
        shipped = self._syntax.family != "gemma" and getattr(tokenizer, "response_template", None)
        if not (response_template or shipped):
            return
        from tokenspool.worker.text.replies.response_template import template_syntax

        if response_template:
            self._enforcing = self._syntax = template_syntax(response_template, self._template)
        else:
            try:
                syntax = template_syntax(tokenizer.response_template, self._template)
            except (TypeError, ValueError) as error:
                log.warning("Ignoring the model's response template: %s", first_line(error))
                return
            if syntax.has("call") or not self._syntax.family:
                self._syntax = syntax
            if not self._enforcing.family:
                self._enforcing = syntax

    @cached_property
    def _thinks(self) -> bool:
        return self._syntax.has("reasoning") or self._enforcing.has("reasoning")

    def __call__(
        self, job: Job, format: int, ids: list[int], text: str | None, eos_ids: frozenset[int]
    ) -> Reading | None:
        """None if there is nothing to read: the job has no tools, and no thinking to set apart.

        `ids` and `text` are those of its prompt.
        """
        # A chat's text is its answer alone. The text of a raw prompt is all that follows it.
        apart = job.wants_reasoning or (job.messages is not None and format != FIRST_FORMAT)
        if not (job.tools or (apart and self._thinks)):
            return None
        offer, constraint = job.offer, job.constraint
        enforced_by = offer.enforced_by or constraint
        # A response template can only parse. A grammar takes a syntax that we know ourselves.
        syntax = self._enforcing if enforced_by else self._syntax
        if offer.functions and not syntax.has("call"):
            raise InvalidJob(UNKNOWN_CALLS)
        if not (job.tools or syntax.has("reasoning")):
            return None
        regions = _regions(offer, syntax, constraint, apart)
        endings = eos_ids
        if offer.functions:
            endings |= {self._added[name] for name in syntax.endings if name in self._added}
        scanner = Scanner(regions, offer.functions, self._pieces, endings)
        scanner.prime(self._opening(job, ids, text, syntax))
        # Unless it is asked for, thinking that the prompt has not begun does not delay a
        # constrained answer. But Harmony's models always think first.
        at_once = (constraint or offer.mode == "required") and syntax.family != "harmony"
        if at_once and not job.wants_reasoning:
            scanner.regions = tuple(each for each in scanner.regions if each.kind != "reasoning")
        may_think = scanner.thinking or any(each.kind == "reasoning" for each in scanner.regions)
        budget = budget_of(job, self._template) if may_think else None

        if enforced_by and offer.functions and not syntax.family:
            what = "enforced" if offer.enforced_by else 'combined with "tools"'
            raise InvalidJob(
                f'"{enforced_by}" cannot be {what} for this model: a response template tells how'
                " to read its calls, and there is no grammar for them"
            )
        if may_think and not syntax.thinking:
            if field := "reasoning_budget" if job.reasoning_budget is not None else enforced_by:
                raise InvalidJob(
                    f'"{field}" cannot go with "reasoning" for this model: its response template'
                    ' marks thinking with patterns. Give one "open" and one "close" there'
                )
            budget = None
        return Reading(syntax, offer, scanner, endings, budget, enforced_by, format)

    def _opening(self, job: Job, ids: list[int], text: str | None, syntax: Syntax) -> str:
        """The markers of the reply that the prompt has already written."""
        if text is None:
            text = b"".join(map(self._pieces.__getitem__, ids)).decode(errors="replace")
        if (thinking := syntax.thinking) and syntax.family != "harmony":
            if text.rstrip().endswith(thinking.close):
                return thinking.open + thinking.close
            _, opened, thought = text.rpartition(thinking.open.rstrip())
            # Unless the reply was begun for it, a tag with words after it is part of a question.
            begun = job.messages is None or job.messages[-1]["role"] == "assistant"
            in_reply = begun and not self._pieces.special_names.search(thought)
            if opened and thinking.close not in thought and (in_reply or not thought.strip()):
                return thinking.open
            if job.messages and begun and job.messages[-1].get("content"):
                return "..."  # The answer is under way.
        anchors = [*syntax.anchor.finditer(text)] if syntax.anchor else []
        return text[anchors[-1].end() :] if anchors else ""


def _regions(offer: Offer, syntax: Syntax, constraint: str | None, apart: bool) -> list[Region]:
    """Thinking that is not set `apart` is text, though a call in it is still no call."""
    regions = []
    for region in syntax.regions:
        if region.kind == "reasoning" and not apart:
            if not (constraint or offer.mode == "required"):  # These hold from the first token.
                regions.append(region._replace(kind="text", verbatim=True))
        elif region.kind != "call" or offer.functions:
            regions.append(region)
    return regions
