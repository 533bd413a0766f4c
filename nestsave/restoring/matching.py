"""Pair each slot of a target with what the file has at its path."""

import enum
import operator
import reprlib
from typing import Any

import numpy as np

from nestsave import collector
from nestsave.checkpoint import Checkpoint
from nestsave.errors import UnsupportedTypeError
from nestsave.packing import pack, parsing
from nestsave.restoring import casts, checks, specs
from nestsave.restoring.findings import Findings
from nestsave.restoring.optimizers import match_optimizer
from nestsave.restoring.options import Matching
from nestsave.restoring.plan import Plan
from nestsave.restoring.report import Difference
from nestsave.restoring.saved import Saved
from nestsave.restoring.specs import Spec
from nestsave.restoring.target import Role, Target, is_generator
from nestsave.restoring.transfer import Fill
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import plain
from nestsave.tree import code, generators, values
from nestsave.tree.build import build
from nestsave.tree.classes import Marker
from nestsave.tree.erase import erase
from nestsave.tree.live import is_tensor
from nestsave.tree.names import Names
from nestsave.tree.nodes import LEAVES, SEQUENCE, TENSOR, Static, Tree, take
from nestsave.tree.paths import Path
from nestsave.tree.select import Patterns
from nestsave.tree.standins import Opaque

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_NO_SHAPE = "value"
_LEAF_ROLES = (Role.TENSOR, Role.VALUE, Role.GENERATOR)


def match(checkpoint: Checkpoint, root: Any, at: Path | None, select: Patterns | None, options: Matching) -> Plan:
    """Reads no tensor data."""
    with collector.paused():
        names = Names()
        saved, target = Saved(checkpoint, at, select, names), Target(root, names)
        saved.rename(options, target)
        plan = Plan(saved, target, Findings(target.names, options))
        _Matcher(plan).run()
    return plan


class _Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.saved, self.target, self.findings = plan, plan.saved, plan.target, plan.findings
        self.live = plan.target.live
        self._tensors = self.target.having(Role.TENSOR)
        self._firsts = self.live.ties(self._tensors)
        self._ties: dict[int, Fill | None] = {}  # by the first node of each
        self._unfilled: list[int] = []

    def run(self) -> None:
        saved, findings, plan = self.saved, self.findings, self.plan
        matchers = {
            Role.TENSOR: self._tensor,
            Role.VALUE: self._value,
            Role.GENERATOR: self._generator,
            Role.COMPOSITE: self._composite,
            Role.FIXED: self._fixed,
            Role.OPEN: self._open,
            Role.OPTIMIZER: self._optimizer,
            Role.LIST: self._list,
            Role.UNKNOWN: self._unknown,
        }
        evident = saved.evident(self.target)
        plan.tensors = self._exact_fits(evident)
        for node, role in self.target.slots.items():
            if node in plan.tensors:
                plan.fills.append(plan.tensors[node])
                findings.loaded.append(~node)
                continue
            source = saved.find(self.target, node, evident.item(node), only_leaves=role in _LEAF_ROLES)
            if source is not None and matchers[role](node, ~node, source):
                saved.take(source)
            elif role not in (Role.FIXED, Role.LIST):
                self._unfilled.append(node)
        for node in self._unfilled:
            self._absent(node, ~node)
        for node in saved.left_over():
            findings.unexpected.append(
                (saved.name(node), saved.form(node).shape if saved.is_tensor(node) else _NO_SHAPE)
            )
        for node in filter(saved.is_used, saved.undecided):
            has, hint = f"has a value for each of {saved.undecided[node]} ranks", "from_rank= chooses one"
            findings.differ(saved.name(node), Difference("rank", has, "is in a job of another size", hint))
        findings.renamed, findings.subtrees = saved.renames(), saved.subtrees
        findings.not_restored += [name for name, _ in self.target.outside_state()]

    def _exact_fits(self, evident: Array) -> dict[int, Fill]:
        """Settle at once the untied tensors whose source has their very form, since there is nothing to say of them."""
        saved, index = self.saved, self.saved.checkpoint.reader.index
        is_usual = saved.tree.mask(lambda t: is_tensor(t) and t.name != "weak" and not t.name.startswith(specs.KEY))
        is_candidate = (evident >= 0) & is_usual[evident]
        is_candidate[list(self._firsts)] = False
        nodes = np.array(self._tensors, np.int64)[is_candidate[self._tensors]]
        tensors = np.array(list(map(saved.tree.payloads.__getitem__, evident[nodes].tolist())), np.int64)
        distinct, positions = specs.specs_of(take(self.live.objects, nodes.tolist()))
        forms: dict[Any, int] = {form: number for number, form in enumerate(index.forms)}
        wanted = [forms.get(spec[1:3], -1) if spec and not spec.variant and _holds(spec) else -1 for spec in distinct]
        fits = np.array(wanted, np.int64)[positions] == index.tensor_forms[tensors]
        saved.take_leaves(evident[nodes[fits]])
        chosen, objects = list[Any](distinct), self.live.objects
        return {
            node: Fill(~node, tensor, (spec := chosen[position]).dtype, spec, objects[node])
            for node, tensor, position, fit in zip(nodes.tolist(), tensors.tolist(), positions, fits.tolist())
            if fit
        }

    def _absent(self, node: int, name: int) -> None:
        value, role = self.live[node], self.target.slots[node]
        if role is Role.TENSOR and (tie := self._firsts.get(node)) in self._ties:
            if (fill := self._ties[tie]) is not None:
                self.plan.tensors[node] = fill
                self.findings.loaded.append(name)
        elif role is Role.TENSOR:
            self.findings.missing.append((name, self._spec(node).shape))
        elif role is Role.OPEN or (value is not None and value is not Marker.UNSET):
            self.findings.missing.append((name, _NO_SHAPE))

    # Each of the following says whether the slot has a use for the source, even one that does not fit.

    def _tensor(self, node: int, name: int, source: int) -> bool:
        saved, spec = self.saved, self._spec(node)
        if saved.is_tensor(source):
            fill = self.plan.fill(name, source, spec, self.live[node])
        elif saved.is_none(source) or saved.tree.type(source).core not in LEAVES:
            return False
        else:
            fill = self._number_as_tensor(node, name, source, spec)
        first = self._ties.setdefault(self._firsts.get(node, node), fill)
        if fill is None or first is None:
            return True
        if fill is first:
            self.plan.fills.append(fill)
        elif (equal := checks.equal_by_index(saved.checkpoint.reader.index, first, fill)) is None:
            self.plan.doubtful_ties.append((first, fill))
        elif not equal:
            checks.conflict(self.findings, first.name, fill.name)
            return True
        self.plan.tensors[node] = first
        self.findings.loaded.append(name)
        return True

    def _spec(self, node: int) -> Spec:
        try:
            spec = specs.spec_of(self.live[node], self.target.tree.type(node).kind)
            if not _holds(spec):
                raise UnsupportedTypeError(f"JAX cannot hold {dtypes.label(spec.dtype)}; set jax_enable_x64")
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"cannot restore {self.live.paths.describe(node)}: {error}") from None
        return spec

    def _number_as_tensor(self, node: int, name: int, source: int, spec: Spec) -> Fill | None:
        """A step counter is a Python number until the first compiled step, and a tensor from then on."""
        number = None if self.saved.tree.type(source).core == TENSOR else self._build(source)
        array = np.array(number if isinstance(number, _NUMBERS) else None)
        if array.dtype.hasobject or spec.shape or not casts.possible(array.dtype, spec.dtype):
            wanted = f"{specs.label(spec.dtype, spec.variant)} {spec.shape}"
            self.findings.differ(name, Difference("type", self._describe(source), wanted))
            return None
        fill = Fill(name, array, dtypes.carried(array.dtype), spec, self.live[node])
        try:
            is_exact = casts.cast(array, spec.dtype).item() == array.item()
        except casts.RangeError as error:
            checks.out_of_range(self.findings, fill, error)
            return None
        return fill if is_exact or self.plan.fits(name, fill.dtype, (), "", spec) else None

    def _value(self, node: int, name: int, source: int) -> bool:
        saved, old, origin = self.saved, self.live[node], self.saved.tree.type(source)
        if origin.kind == "code":
            return old is None or self._fixed(node, name, source)
        if origin.core not in LEAVES or (saved.is_tensor(source) and (old is None or old is Marker.UNSET)):
            return False
        if saved.is_tensor(source) and (saved.form(source).shape or not isinstance(old, _NUMBERS)):
            self.findings.differ(name, Difference("type", self._describe(source), _SHORT.repr(old)))
            return True
        if origin.core == TENSOR:
            return self._open(node, name, source)
        new = self._build(source)
        if isinstance(old, enum.Enum) and origin.kind == "enum":  # its class may be local, or may have moved
            member = values.enum_member(type(old), *saved.tree.payloads[source])
            new = new if member is None else member
            if isinstance(new, Opaque):
                self.findings.differ(name, Difference("type", new, f"a member of {type(old).__name__}"))
                return True
        self.plan.values[node] = new
        if new is old or _same(saved.tree, source, self.target.tree, node):
            self.plan.unchanged.add(node)
        self.findings.loaded.append(name)
        return True

    def _generator(self, node: int, name: int, source: int) -> bool:
        if self.saved.is_none(source):
            return False
        new = self._build(source) if is_generator(self.saved.tree.type(source)) else None
        found = self._describe(source) if new is None or isinstance(new, Opaque) else generators.algorithm(new)
        if found != (wanted := generators.algorithm(self.live[node])):
            self.findings.differ(name, Difference("type", found, wanted))
        else:
            self.plan.values[node] = new
            self.findings.loaded.append(name)
        return True

    def _composite(self, node: int, name: int, source: int) -> bool:
        saved, tree = self.saved, self.target.tree
        if saved.tree.type(source) != tree.type(node):
            wanted = f"{tree.type(node).name or tree.type(node).kind} array"
            self.findings.differ(name, Difference("type", self._describe(source), wanted))
            return True
        with parsing(f"the array at {saved.paths.describe(source)}"):
            parts = dict(saved.paths.entries(source))
            data = parts.get("values", parts.get("data"))
            shape = self._build(parts["shape"]) if "shape" in parts else saved.form(parts["data"]).shape
            shape = tuple(map(operator.index, shape))
            dtype = None if data is None else dtypes.label(saved.form(data).dtype)
        if dtype not in (None, wanted := str(self.live[node].dtype).removeprefix("torch.")):
            self.findings.differ(name, Difference("dtype", dtype, wanted))
            return True
        fits = self.findings.same_shape(name, shape, tuple(self.live[node].shape))
        return not fits or self._open(node, name, source)

    def _fixed(self, node: int, name: int, source: int) -> bool:
        saved, tree = self.saved, self.target.tree
        if saved.tree.has_any(saved.omitted, source):
            return False
        if tree.has_any(tree.tensors, node):
            self.findings.not_restored.append(name)
        elif saved.tree.has_any(saved.tree.tensors, source):
            return False
        elif not _same(saved.tree, source, tree, tree.content(node)):
            # Both go through the same erasure, so that a function shows as its name on either side.
            ours = build(erase(Static(self.live[node])), [])
            difference = Difference("static", self._describe(source), _SHORT.repr(ours))
            if type(ours) is int and node and tree.type(tree.parents[node]).name.endswith("._stateful:StateIndex"):
                hint = "eqx.nn.State is keyed by this position, so the layer would get another's state"
                self.findings.differ(name, difference._replace(kind="position", hint=hint))
            else:
                self.findings.static[name] = difference
        return True

    def _open(self, node: int, name: int, source: int) -> bool:
        tree = self.saved.tree
        if tree.has_any(self.saved.omitted, source):
            return False
        # The boxes around the source say what class it has, unless the target has its own.
        if self.target.slots[node] is Role.OPEN and not self.target.tree.is_wrapped(node):
            while tree.is_wrapped(source):
                source -= 1
        self.plan.adopted[node] = source
        self.saved.take(source)
        self.findings.loaded.append(name)
        return True

    def _optimizer(self, node: int, name: int, source: int) -> bool:
        return match_optimizer(self.plan, node, source)

    def _list(self, node: int, name: int, source: int) -> bool:
        is_moved = bool(self.saved.changed) and self.target.names[node] in self.saved.changed
        is_comparable = not is_moved and not self.findings.options.renumber
        if is_comparable and self.saved.tree.type(source).core == SEQUENCE:
            self.findings.check_length(name, self.saved.tree.arity(source), self.target.tree.arity(node))
        return False

    def _unknown(self, node: int, name: int, source: int) -> bool:
        value, error = self.target.tree.payloads[node]
        hint = plain(f"{error}; see nestsave.register")
        self.findings.differ(name, Difference("type", self._describe(source), code.name_of(type(value)), hint))
        return True

    def _build(self, source: int) -> Any:
        tree = self.saved.tree
        if tree.types[source] == 0:
            return tree.payloads[source]
        return build(tree.subtree(source), [], libraries.NAMES)

    def _describe(self, source: int) -> str:
        tree = self.saved.tree
        if self.saved.is_tensor(source):
            dtype, shape = self.saved.form(source)
            return f"{specs.label(dtype, tree.type(source).name)} {shape}"
        if tree.has_any(tree.tensors, source) or is_generator(tree.type(source)):
            return tree.type(source).short_name
        return _SHORT.repr(self._build(source))


class _Short(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        # reprlib goes by the name of a class, which a file chooses, and it raises on a huge int.
        is_built_in = type(x) in (tuple, list, dict, set, frozenset, str)
        return super().repr1(x, level) if is_built_in else self.repr_instance(x, level)


_SHORT = _Short()
_SHORT.maxother = _SHORT.maxstring = 80


def _holds(spec: Spec) -> bool:
    return spec.library != "jax" or libraries.adapter("jax").holds(spec.dtype)


def _same(one: Tree, first: int, other: Tree, second: int) -> bool:
    """Whether two subtrees would be saved alike. The first holds no tensors."""
    if one.types[first] == other.types[second] == 0 and (value := one.payloads[first]) and value == value:
        return type(value) is type(other.payloads[second]) and value == other.payloads[second]  # not zero, nor NaN
    ours, theirs = range(first, one.ends[first]), range(second, other.ends[second])
    if list(map(one.type, ours)) != list(map(other.type, theirs)):
        return False
    return pack(one.payloads[first : ours.stop]) == pack(other.payloads[second : theirs.stop])
