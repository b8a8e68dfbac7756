"""`reasoning_effort` as a chat template's variables, or as a budget if it has no levels."""

import re
from typing import Any, get_args

from tokenspool.schemas.job import Effort, Job

LEVELS: tuple[str, ...] = get_args(Effort)
USUAL_LEVELS = ("low", "medium", "high")
BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
SWITCHES = ("enable_thinking", "thinking")


def effort_variables(effort: str, template: str) -> list[dict[str, Any]]:
    """To try in turn, the nearest level first, since a template may refuse those that it lacks."""
    switches = dict.fromkeys(SWITCHES, effort != "none")
    if "reasoning_effort" not in template:
        return [switches]
    lines = "".join(line for line in template.splitlines() if "effort" in line)
    named = [level for level in LEVELS if re.search(rf"[\"']{level}[\"']", lines)]
    known = {*USUAL_LEVELS, *named} - ({"none"} if effort != "none" else set())
    wanted = LEVELS.index(effort)
    nearest = sorted(known, key=lambda each: (abs(LEVELS.index(each) - wanted), each))
    return [switches | {"reasoning_effort": level} for level in nearest]


def budget_of(job: Job, template: str) -> int | None:
    """Some templates cannot turn thinking off, so "none" is a budget for any."""
    if job.reasoning_effort == "none":
        return 0
    if job.reasoning_budget is not None or (job.messages and "reasoning_effort" in template):
        return job.reasoning_budget
    return BUDGETS.get(job.reasoning_effort or "")
