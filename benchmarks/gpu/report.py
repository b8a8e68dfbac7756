"""The findings as Markdown, to paste into an issue."""

from collections import defaultdict

# The time of the second part over that of the first.
SPEEDS = {
    "Ours over vLLM": ("stack", "vllm"),
    "`--exact` over vLLM": ("stack-exact", "vllm"),
    "`--exact` over vLLM's batch-invariant mode": ("stack-exact", "vllm-exact"),
    "Two ranks over vLLM's two": ("stack-two", "vllm-two"),
    "`--engine vllm` over vLLM alone": ("stack-vllm", "vllm"),
    "`--exact` over our default": ("stack-exact", "stack"),
    "With the queue over without": ("stack", "engine"),
}


def markdown(command, findings):
    """`findings` has, for each model, a list of (part, row)."""
    machines = [row["machine"] for rows in findings.values() for _, row in rows if "machine" in row]
    lines = ["## tokenspool's GPU benchmark", "", f"`{command}`"]
    lines += _table(["", "This machine"], machines[0].items()) if machines else []
    for model, rows in findings.items():
        lines += ["", f"### {model}", *_checks(rows), *_timings(rows), *_details(rows)]
    return "\n".join(lines)


def _checks(rows):
    checks = [(part, row) for part, row in rows if "check" in row]
    verdicts = [
        (part, row["check"], "ok" if row["passed"] else "**FAILED**", row.get("detail") or "")
        for part, row in checks
    ]
    return _table(["Part", "Check", "Verdict", "Detail"], verdicts)


def _timings(rows):
    seconds, starts = defaultdict(dict), {}
    for part, row in rows:
        if "workload" in row:
            seconds[part][row["workload"]] = row["seconds"]
        elif "start_seconds" in row:
            starts[part] = f"{row['start_seconds']:.1f}"
    workloads = [*dict.fromkeys(name for own in seconds.values() for name in own)]

    def cells(values, form):
        return [form.format(values[name]) if name in values else "" for name in workloads]

    def ratios(above, below):
        return {name: above[name] / below[name] for name in above.keys() & below.keys()}

    times = [[part, *cells(own, "{:.3f}"), starts[part]] for part, own in seconds.items()]
    speeds = [
        [words, *cells(ratios(seconds[theirs], seconds[ours]), "{:.2f}")]
        for words, (ours, theirs) in SPEEDS.items()
        if ours in seconds and theirs in seconds
    ]
    least = next((row["least_seconds"] for _, row in rows if "least_seconds" in row), {})
    if shares := ratios(least, seconds.get("stack", {})):
        speeds.append(["Ours over the bandwidth limit", *cells(shares, "{:.1%}")])
    return _table(["Seconds", *workloads, "start"], times) + _table(["Speed", *workloads], speeds)


def _details(rows):
    steps, logs = [], []
    for part, row in rows:
        if "steps" in row:
            kernels = ", ".join(f"`{name}` {s:.3f}" for name, s in row.get("kernels", {}).items())
            replays = f"{row['replayed']:,} of {row['steps']:,}"
            steps.append([part, row["workload"], replays, f"{row['host_waited']:.3f}", kernels])
        if "log" in row:
            logs += ["", f"From the log of `{part}`:", "", "````", row["log"], "````"]
    head = ["Part", "Workload", "Steps replayed", "Seconds the host waited", "Seconds by kernel"]
    return _table(head, steps) + logs


def _table(head, rows):
    lines = [" | ".join(str(cell).replace("|", "\\|") for cell in row) for row in [head, *rows]]
    lines.insert(1, " | ".join(["---"] * len(head)))
    return ["", *(f"| {line} |" for line in lines)] if len(lines) > 2 else []
