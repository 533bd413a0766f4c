"""What a restore will do, settled from the index before anything changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nestsave.destinations import fetch
from nestsave.restoring import casts, checks, specs
from nestsave.restoring.findings import Findings
from nestsave.restoring.report import Difference
from nestsave.restoring.saved import Saved
from nestsave.restoring.specs import Spec
from nestsave.restoring.target import Target
from nestsave.restoring.transfer import Fill, Transfer
from nestsave.tensors import libraries
from nestsave.tensors.dtypes import DType, Shape
from nestsave.tree.build import build
from nestsave.tree.nodes import LIST, Tree

Keep = Callable[[Any], Any]  # gives a value of the target that stays, or a copy of it


@dataclass
class Plan:
    """The mappings are keyed by node of the target."""

    saved: Saved
    target: Target
    findings: Findings
    fills: list[Fill] = field(default_factory=list)
    tensors: dict[int, Fill] = field(default_factory=dict)  # tied nodes share a fill
    values: dict[int, Any] = field(default_factory=dict)
    unchanged: set[int] = field(default_factory=set)  # values that the target has already
    adopted: dict[int, int] = field(default_factory=dict)  # subtrees of the file that load as they were saved
    optimizers: dict[int, Callable[[Keep], Any]] = field(default_factory=dict)  # each gives the state, after the fills
    moments: list[Fill] = field(default_factory=list)  # the fills for state that an optimizer has already
    doubtful_ties: list[tuple[Fill, Fill]] = field(default_factory=list)

    def fits(self, name: int, dtype: DType, shape: Shape, variant: str, spec: Spec) -> bool:
        """Whether such a tensor can go where `spec` says. Any difference is noted."""
        if not self.findings.same_shape(name, shape, spec.shape):
            return False
        if dtype == spec.dtype and not variant.startswith(specs.KEY) and not spec.variant.startswith(specs.KEY):
            return True
        saved, wanted = specs.label(dtype, variant), specs.label(spec.dtype, spec.variant)
        if saved == wanted:
            return True
        possible = casts.possible(dtype, spec.dtype)
        allowed = possible and self.findings.options.cast
        self.findings.differ(
            name, Difference("dtype", saved, wanted, "cast=True converts it" * possible), allowed=allowed
        )
        return allowed

    def fill(self, name: int, source: int, spec: Spec, like: Any = None) -> Fill | None:
        """The fill from a tensor node of the file, if that fits."""
        (dtype, shape), origin = self.saved.form(source), self.saved.tree.type(source)
        if not self.fits(name, dtype, shape, origin.name, spec):
            return None
        if spec.library == "jax" and origin.name == "weak":  # it decides the dtype of later results
            spec = spec._replace(variant=origin.name)
        return Fill(name, self.saved.tree.payloads[source], dtype, spec, like)

    def check(self, transfer: Transfer) -> None:
        """Raise unless the file fits, in its values too."""
        self.findings.raise_unless_ok(self.saved.checkpoint.name)
        checks.check_casts(transfer, self.findings, self.fills)
        checks.check_ties(transfer, self.findings, self.doubtful_ties)
        self.findings.raise_unless_ok(self.saved.checkpoint.name)

    def load_adopted(self, transfer: Transfer) -> dict[int, Any]:
        tree = self.saved.tree
        types, payloads = [len(tree.schema)], [len(self.adopted)]
        for node in self.adopted.values():
            types += tree.types[node : tree.ends[node]]
            payloads += tree.payloads[node : tree.ends[node]]
        together, tensors = Tree([*tree.schema, LIST], types, payloads), []
        if together.tensors:
            checkpoint, threads = transfer.checkpoint, transfer.threads
            tensors = fetch(checkpoint, together, verify=transfer.verify, threads=threads, meter=transfer.meter)
        return dict(zip(self.adopted, build(together, tensors, libraries.NAMES)))

    def filled(self, keep: Keep) -> dict[int, Any]:
        """What the fills have made of the target's nodes."""
        tensors = {node: fill.tensor for node, fill in self.tensors.items()}
        return tensors | {node: state(keep) for node, state in self.optimizers.items()}
