"""Results as Markdown tables and as a chart."""

from dataclasses import dataclass
from statistics import median

from launcher.backends.cpu.plan import MIN_SCREENED

OURS = "mindlaunch"
PEERS = {"OpenVINO": "#2a78b5", "llama.cpp": "#d9822b"}

BYTES = {"16-bit": 2, "int8": 1, "int4": 4.25 / 8}


def speed(measure, calls, times):
    """Tokens per second. Prefill is timed on the longest prompts, up to their first token."""
    if measure == "whole":
        return sum(sum(lengths) for _, lengths in calls) / times["seconds"]
    pairs = list(zip(calls, times["calls"], strict=True))
    if measure == "decode":
        parts = [(lengths[0] - 1, after) for (_, lengths), (_, after) in pairs if lengths[0] > 1]
    else:
        parts = [(len(prompts[0]), before) for (prompts, _), (before, _) in pairs if len(prompts[0]) > 100]
    return sum(tokens for tokens, _ in parts) / sum(seconds for _, seconds in parts)


@dataclass
class Result:
    title: str
    measure: str
    precision: str
    parameters: tuple[int, int, int]
    runs: dict[str, list[dict]]

    def median(self, label):
        return median(run["speed"] for run in self.runs[label])

    def ratio(self, label):
        """The median over the rounds, since each has its own lengths."""
        return median(
            ours["speed"] / theirs["speed"] for ours, theirs in zip(self.runs[OURS], self.runs[label], strict=False)
        )

    def figure(self, label):
        if label not in self.runs:
            return ""
        value = self.median(label)
        text = f"{value:,.{int(value < 100)}f}"
        return text if label == OURS else f"{text} (**{self.ratio(label):.2f}x**)"

    def rate(self):
        """Of the matrices alone: their bytes where memory is the limit, and their operations where arithmetic is."""
        layers, output, prefill = self.parameters
        if self.measure == "decode":
            output_bytes = BYTES["int4"] if output >= MIN_SCREENED else max(BYTES[self.precision], 1)
            return f"{(layers * BYTES[self.precision] + output * output_bytes) * self.median(OURS) / 1e9:.0f} GB/s"
        return f"{2 * prefill * self.median(OURS) / 1e9:,.0f} GFLOP/s" if self.measure == "prefill" else ""


def row(result):
    others = [f"{label}: {result.figure(label)}" for label in result.runs if label not in (OURS, *PEERS)]
    memory = f"{max(run['peak_bytes'] for run in result.runs[OURS]) / 1e9:.2f} GB"
    cells = [
        result.title[0].upper() + result.title[1:],
        *map(result.figure, (OURS, *PEERS)),
        "; ".join(others),
        result.rate(),
        memory,
    ]
    return f"| {' | '.join(cells)} |"


def tables(results, limits):
    lines = []
    for precision in dict.fromkeys(result.precision for result in results):
        lines += [
            f"| {precision}, tokens/s | {OURS} | {' | '.join(PEERS)} | Others | Our rate | Our memory |",
            "|---" * 7 + "|",
        ]
        lines += [row(result) for result in results if result.precision == precision]
        lines += [
            f"| The machine's limits | | | | | {limits['GB/s']:.0f} GB/s, {limits[precision]:,.0f} GFLOP/s | |",
            "",
        ]
    return "\n".join(lines)


def chart(results):
    """A bar for each ratio, from the line where the two engines are level."""
    left, scale, y, marks = 380, 90, 50, []
    level, right = left + scale, 600
    for result in results:
        if peers := [peer for peer in PEERS if peer in result.runs]:
            marks.append(f'<text x="10" y="{y + 10}">{result.precision}: {result.title.replace("`", "")}</text>')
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
