"""Results as Markdown tables and as a chart."""

from dataclasses import dataclass
from statistics import median

from benchmarks.inference.workloads import Workload

OURS = "mindlaunch"
PEERS = {"OpenVINO": "#2a78b5", "llama.cpp": "#d9822b"}


def speed(measure, calls, times):
    """Larger is better."""
    new = sum(sum(lengths) for _, lengths in calls)
    read = sum(len(ids) for prompts, _ in calls for ids in prompts)
    if measure == "decode":
        return (new - len(calls)) / times["after_first"]
    return {"seconds": 1, "prefill": read, "rate": new}[measure] / times["seconds"]


@dataclass
class Result:
    workload: Workload
    int8: bool
    calls: list
    parameters: tuple[int, int]
    runs: dict[str, list[dict]]

    @property
    def precision(self):
        return "int8" if self.int8 else "16-bit"

    def median(self, label):
        return median(run["speed"] for run in self.runs[label])

    def ratio(self, label):
        return self.median(OURS) / self.median(label)

    def figure(self, label):
        if label not in self.runs:
            return ""
        value = self.median(label)
        text = f"{1 / value:.1f} s" if self.workload.measure == "seconds" else f"{value:,.{int(value < 200)}f} tok/s"
        return text if label == OURS else f"{text} (**{self.ratio(label):.2f}x**)"

    def rate(self):
        """Of the matrices alone: their bytes where memory is the limit, and their operations where arithmetic is."""
        layers, output = self.parameters
        if self.workload.measure == "decode":
            return f"{(layers + output) * (2 - self.int8) * self.median(OURS) / 1e9:.0f} GB/s"
        return f"{2 * layers * self.median(OURS) / 1e9:,.0f} GFLOP/s" if self.workload.measure == "prefill" else ""


def row(result):
    others = [f"{label}: {result.figure(label)}" for label in result.runs if label not in (OURS, *PEERS)]
    memory = f"{max(run['peak_bytes'] for run in result.runs[OURS]) / 1e9:.2f} GB"
    cells = [result.workload.title, *map(result.figure, (OURS, *PEERS)), "; ".join(others), result.rate(), memory]
    return f"| {' | '.join(cells)} |"


def tables(results, limits):
    lines = []
    for precision in dict.fromkeys(result.precision for result in results):
        lines += [f"| {precision} | {OURS} | {' | '.join(PEERS)} | Others | Our rate | Our memory |", "|---" * 7 + "|"]
        lines += [row(result) for result in results if result.precision == precision]
        lines += [
            f"| The machine's limits | | | | | {limits['GB/s']:.0f} GB/s, {limits[precision]:,.0f} GFLOP/s | |",
            "",
        ]
    return "\n".join(lines)


def chart(results):
    """A bar for each ratio, from the line where the two engines are level."""
    left, scale, y, marks = 330, 90, 50, []
    level, right = left + scale, 600
    for result in sorted(results, key=lambda result: result.int8):
        if peers := [peer for peer in PEERS if peer in result.runs]:
            marks.append(f'<text x="10" y="{y + 10}">{result.precision}: {result.workload.title}</text>')
        for peer in peers:
            end = left + scale * result.ratio(peer)
            right = max(right, end + 120)
            size = f'x="{min(end, level):.0f}" y="{y}" width="{abs(end - level):.0f}" height="12"'
            marks.append(f'<rect {size} fill="{PEERS[peer]}"/>')
            marks.append(f'<text x="{max(end, level) + 5:.0f}" y="{y + 10}">{result.ratio(peer):.2f}x {peer}</text>')
            y += 15
        y += 8 * bool(peers)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right:.0f} {y + 10}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n'
        '<text x="10" y="24" font-size="15">Our speed over that of each peer. Left of the line is a loss.</text>\n'
        f'<path d="M{level} 40V{y}" stroke="black"/>\n' + "\n".join(marks) + "\n</svg>\n"
    )
