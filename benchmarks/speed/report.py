"""Timings as Markdown tables, and as a chart."""

from itertools import pairwise
from statistics import median

import numpy as np

COLOURS = {"tokenspool": "#0b7285", "vllm": "#e8a33d", "llama.cpp": "#9aa5b1"}
PEERS = ("vllm", "llama.cpp", "transformers")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) + "\n"


def medians(timings):
    """{workload: {contender: [Timing]}} as {workload: {contender: seconds}}."""
    return {
        workload: {name: median(each.seconds for each in runs) for name, runs in by_name.items()}
        for workload, by_name in timings.items()
    }


def times_table(seconds, names, limits):
    rows = []
    for workload, of in seconds.items():
        peers = [of[name] for name in PEERS if name in of]
        cells = [f"{of[name]:.2f}" if name in of else "" for name in names]
        lead = f"{min(peers) / of['tokenspool']:.2f}" if peers else ""
        shares = [f"{least / of['tokenspool']:.0%}" for least in limits[workload]]
        rows.append([workload, *cells, lead, *shares])
    return table(
        ["Seconds", *names, "Lead over the fastest peer", "Of compute", "Of bandwidth"], rows
    )


def overheads_table(extras):
    """{comparison: the share of time that each round added}."""
    rows = [
        [name, f"{median(shares):+.1%}", f"{max(shares):+.1%}"] for name, shares in extras.items()
    ]
    return table(["", "Median", "Worst"], rows)


def memory_table(timings, names):
    runs = {name: [t for of in timings.values() for t in of.get(name, [])] for name in names}
    peaks = [f"{max(t.peak_bytes for t in of) / 1e9:.2f}" if of else "" for of in runs.values()]
    return table(["", *names], [["Peak memory, GB", *peaks]])


def latency_table(arrivals_by_name):
    """The wait before a delivery of several tokens is shared between them."""
    rows = []
    for name, jobs in arrivals_by_name.items():
        firsts = [arrivals[0][0] for arrivals in jobs]
        pairs = [pair for arrivals in jobs for pair in pairwise(arrivals)]
        gaps = [(at - before) / count for (before, _), (at, count) in pairs for _ in range(count)]
        figures = [*np.percentile(firsts, [50, 99]), *np.percentile(gaps, [50, 99])]
        rows.append([name, *(f"{figure * 1000:,.0f}" for figure in figures)])
    header = ["Milliseconds", "First token p50", "p99", "Between tokens p50", "p99"]
    return table(header, rows)


def chart(seconds):
    """Bars of wall time. Each workload has its own scale, on which its slowest bar is full."""
    shapes, y = [], 14
    for workload, of in seconds.items():
        shown = {name: of[name] for name in COLOURS if name in of}
        shapes.append(f'<text x="12" y="{y + 13}" font-weight="bold">{workload}</text>')
        for name, value in shown.items():
            width = 400 * value / max(shown.values())
            shapes += [
                f'<text x="166" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="174" y="{y}" width="{width:.0f}" height="16" fill="{COLOURS[name]}"/>',
                f'<text x="{180 + width:.0f}" y="{y + 13}">{value:.1f} s</text>',
            ]
            y += 20
        y += 14
    size = f'width="640" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
