"""What `compare_conversion` returns."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from lapilli.base.tables import table
from lapilli.trace.analysis import text

EMBEDDING, HEAD = "embed_tokens", "lm_head"  # the stages before and after the layers
Kind = Literal["tokenizer", "template", "weights", "settings", "architecture", "engine"]
_LISTED = 8


@dataclass(frozen=True)
class Finding:
    """A difference from the original that quantisation does not explain."""

    kind: Kind
    scope: str  # the stage in which it first acts, such as "layers.3"; "" if it lies in none
    cause: str

    def __str__(self) -> str:
        return text.printable(f"{self.scope or self.kind}: {self.cause}")


@dataclass(frozen=True)
class StageRow:
    """The embedding, a layer, or the final norm with the head.

    An error is the norm of a token's difference over that of the original's state, as the root
    mean square of all tokens.
    """

    scope: str
    types: str  # of its matrices in the file
    weight_error: float  # the relative error of its weights
    predicted: float  # the same, as the types predict it for these weights
    added: float  # its error when it gets the original's input
    error: float  # its error when the whole file runs
    failed: bool


@dataclass(frozen=True, repr=False)
class ConversionReport:
    failures: list[Finding]  # in the order in which a prompt meets them
    rows: list[StageRow]  # empty if the two models cannot be run side by side
    notes: list[str]
    tokens: int
    kl_divergence: float  # of the file's next tokens from the original's, in nats; the mean
    top_agreement: float  # the share of positions at which both find the same token likeliest

    def __repr__(self) -> str:
        return f"<ConversionReport: {text.count(len(self.failures), 'failure')}>"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def first_failure(self) -> Finding | None:
        return next(iter(self.failures), None)

    @property
    def verdict(self) -> str:
        if self.ok:
            return "The conversion is sound: rounding and quantisation explain the difference."
        if all(finding.kind == "engine" for finding in self.failures):
            return "There is no verdict on the file, because Lapilli and transformers disagree."
        return "The conversion is broken, or was made from another model."

    def __str__(self) -> str:
        lines = [self.verdict, *(f"  {finding}" for finding in self.failures[:_LISTED])]
        if len(self.failures) > _LISTED:
            lines.append(f"  and {len(self.failures) - _LISTED:,} more")
        parts = [*self._measurements(), *map(text.printable, self.notes), "\n".join(lines)]
        return "\n\n".join(parts)

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""

        def plain(values: dict[str, Any]) -> dict[str, Any]:
            return {k: text.number(v) if isinstance(v, float) else v for k, v in values.items()}

        first = self.first_failure and asdict(self.first_failure)
        own = {"ok": self.ok, "verdict": self.verdict, "first_failure": first}
        return own | plain(asdict(self)) | {"rows": [plain(asdict(row)) for row in self.rows]}

    def _measurements(self) -> list[str]:
        if not self.rows:
            return []
        lines = [
            (
                row.scope,
                row.types,
                *(f"{x:.2e}" for x in (row.weight_error, row.predicted, row.added, row.error)),
                "differs" if row.failed else "",
            )
            for row in self.rows
        ]
        header = ("stage", "types", "weights", "predicted", "added", "error", "")
        return [
            "Errors are relative. A stage's `added` is its error on the original's input.\n"
            + table(header, lines, (2, 3, 4, 5)),
            f"Over {text.count(self.tokens, 'token')}, the mean KL divergence is "
            f"{self.kl_divergence:.3g}, and the likeliest token is the same at "
            f"{self.top_agreement:.0%}.",
        ]


def stage_names(num_layers: int) -> list[str]:
    return [EMBEDDING, *(f"layers.{index}" for index in range(num_layers)), HEAD]


def stage_of(tensor_name: str) -> str:
    if tensor_name.startswith("layers."):
        return ".".join(tensor_name.split(".")[:2])
    return HEAD if tensor_name.startswith(("norm.", f"{HEAD}.")) else EMBEDDING
