"""The account of every row read, and of the tokens that came of them."""

from dataclasses import asdict, dataclass, fields


@dataclass
class Tally:
    """Each row read is kept, dropped or malformed. The cut and the split ones are among the kept."""

    read: int = 0
    kept: int = 0
    cut: int = 0
    split: int = 0
    dropped: int = 0
    malformed: int = 0

    rows: int = 0
    """This and the next count what came out."""
    samples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    places: int = 0
    """Tokens and padding."""

    def add(self, other: "Tally") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    @property
    def fill(self) -> float:
        return self.tokens / self.places if self.places else 1.0

    def to_dict(self) -> dict[str, float]:
        return asdict(self) | {"fill": round(self.fill, 6)}

    def __str__(self) -> str:
        split = f", {self.split:,} split" if self.split else ""
        return (
            f"{self.read:,} rows read: {self.kept:,} kept ({self.cut:,} cut{split}), "
            f"{self.dropped:,} dropped, {self.malformed:,} malformed\n"
            f"{self.samples:,} samples in {self.rows:,} rows: {self.tokens:,} tokens, "
            f"{self.supervised_tokens:,} supervised, fill {self.fill:.2%}"
        )
