"""Fit a saved torch optimizer's state to a live one, whose parameters may be in another order."""

import sys
from dataclasses import dataclass
from typing import Any

from nestsave.restoring import specs
from nestsave.restoring.plan import Keep, Plan
from nestsave.restoring.report import Difference
from nestsave.restoring.specs import Spec
from nestsave.restoring.target import Role
from nestsave.restoring.transfer import Fill
from nestsave.tensors import libraries
from nestsave.tensors.dtypes import Shape
from nestsave.tree import optimizers, paths
from nestsave.tree.build import build
from nestsave.tree.standins import Placeholder

# In torch's own optimizers, these have one value for each element of the parameter.
_ELEMENTWISE = frozenset(
    "acc_delta ax exp_avg exp_avg_sq exp_inf grad_avg max_exp_avg_sq momentum_buffer prev square_avg step_size sum"
    " variance".split()
)
_OWN = ("params", "param_names")  # the keys of a group that describe the live optimizer


@dataclass(frozen=True)
class _Stored:
    """Stands for a tensor while a saved state is looked at."""

    node: int


def match_optimizer(plan: Plan, node: int, source: int) -> bool:
    """False if the file has no optimizer's state there."""
    tree = plan.saved.tree
    if tree.has_any(plan.saved.omitted, source):
        return False
    nodes = tree.among(tree.tensors, source)
    state = build(tree.subtree(source), list(map(_Stored, nodes)), libraries.NAMES)
    if not _is_state(state):
        return False
    _Match(plan, node, source, state, nodes).run()
    return True


def _is_state(state: Any) -> bool:
    if not isinstance(state, dict) or not isinstance(state.get("state", {}), dict):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(type(key) in (int, str) for key in group["params"])
        for group in groups
    )


def _members(state: dict[str, Any]) -> list[tuple[Any, int, Any]]:
    """For each parameter: its key in the state, its group, and the name that the optimizer was given for it."""
    return [
        (key, number, given)
        for number, group in enumerate(state["param_groups"])
        for key, given in zip(group["params"], group.get("param_names") or [None] * len(group["params"]))
    ]


class _Match:
    def __init__(self, plan: Plan, node: int, source: int, state: Any, tensors: list[int]) -> None:
        self.plan, self.findings, self.node, self.source = plan, plan.findings, node, source
        self.name = plan.target.names[node]
        self.theirs, self.ours = state, plan.target.live[node]
        self.optimizer = plan.target.holder(node)
        self.parameters = optimizers.parameters(self.optimizer)
        self.saved_members, self.members = _members(state), _members(self.ours)
        self.tensors = tensors
        self.fills: dict[int, Fill | None] = {}  # by node of the file
        self.sources: dict[Any, Any] = {}  # for the key of a live parameter, its key in the file

    def _at(self, *steps: Any) -> int:
        return self.findings.names.below(self.name, paths.join(steps))

    def run(self) -> None:
        pairs, findings = self._pairs(), self.findings
        if pairs is None:
            return
        saved_state = self.theirs.get("state")
        for position, (key, group, _) in enumerate(self.members):
            if position not in pairs or saved_state is None:
                findings.missing.append((self._at("state", key), None))
                continue
            self.sources[key], saved_group, _ = self.saved_members[pairs[position]]
            if saved_group != group:
                findings.differ(self._at("state", key), Difference("group", saved_group, group))
            self._parameter(key, saved_state.get(self.sources[key]), self.parameters[position])
        paired = set(pairs.values())
        for position, (key, _, _) in enumerate(self.saved_members):
            if position not in paired:
                findings.unexpected.append((self._at("state", key), None))
                self.fills |= dict.fromkeys(self._stored((saved_state or {}).get(key)))
        self._groups()
        self._compare_classes()
        for node in self.tensors:
            if node not in self.fills:
                self.fills[node] = self.plan.fill(self.name, node, self._as_saved(node))
        self.plan.fills += filter(None, self.fills.values())
        self.plan.optimizers[self.node] = self._state

    def _compare_classes(self) -> None:
        """Adam's state fits AdamW, though the two take different steps."""
        tree, wanted = self.plan.saved.tree, type(self.optimizer).__name__
        if self.source and (origin := tree.type(self.source - 1)).kind == "state" and origin.short_name != wanted:
            self.findings.static[self.name] = Difference("static", origin.short_name, wanted)

    def _pairs(self) -> dict[int, int] | None:
        """For each position among the live parameters, the position in the file: by path, by name, or in order."""
        live_names, saved_names = self._paths()
        if not any(live_names) or not any(saved_names):
            live_names, saved_names = ([given for *_, given in each] for each in (self.members, self.saved_members))
            if not all(live_names) or not all(type(name) is str for name in saved_names):
                live_names, saved_names = [None] * len(live_names), [None] * len(saved_names)
        positions = {name: position for position, name in enumerate(saved_names) if name is not None}
        pairs = {at: positions.pop(name) for at, name in enumerate(live_names) if name in positions}
        unnamed = [at for at, name in enumerate(live_names) if name is None]
        rest = [at for at, name in enumerate(saved_names) if name is None]
        if unnamed and rest and len(unnamed) != len(rest):
            hint = "parameters; save and load the model beside its optimizer to match them by path"
            self.findings.differ(self._at("state"), Difference("length", len(saved_names), len(live_names), hint))
            return None
        return pairs | dict(zip(unnamed, rest))

    def _paths(self) -> tuple[list[Any], list[Any]]:
        """For live and for saved parameters, the memory of the target's tensor that has the same path, or None."""
        target, recorded = self.plan.target, self.plan.saved.parameter_names(self.source)
        if len(recorded) != len(self.saved_members) or not any(recorded):
            return [], []
        nodes = filter(target.live.is_tensor, target.having(Role.TENSOR, Role.OPEN))
        memory = {target.names[node]: target.live.tie(node) for node in nodes}
        known = set(memory.values())
        ours = [view if view in known else None for view in map(optimizers.view_of, self.parameters)]
        return ours, [None if name is None else memory.get(name) for name in recorded]

    @staticmethod
    def _stored(entry: Any) -> list[int]:
        return [value.node for value in entry.values() if isinstance(value, _Stored)] if isinstance(entry, dict) else []

    def _parameter(self, key: Any, entry: Any, parameter: Any) -> None:
        """A parameter that has no entry had not been stepped yet."""
        if not isinstance(entry, dict) or not entry:
            return
        current, findings = self.ours["state"].get(key, {}), self.findings
        shapes = {self.plan.saved.form(node).shape for node in self._stored(entry)}
        above = self._at("state", key)
        for field, value in entry.items():
            name = findings.names.below(above, paths.text(field))
            if isinstance(value, _Stored):
                if libraries.library_of(type(current.get(field))) == "torch":
                    fill = self.plan.fill(name, value.node, specs.spec_of(current[field], "torch"), current[field])
                    self.plan.moments += [fill] if fill else []
                else:
                    fill = self.plan.fill(name, value.node, *self._fresh(field, value.node, parameter, shapes))
                self.fills[value.node] = fill
                if fill is None:
                    continue
            findings.loaded.append(name)
        findings.missing += [(self._at("state", key, field), None) for field in current if field not in entry]

    def _as_saved(self, node: int) -> Spec:
        origin = self.plan.saved.tree.type(node)
        library, variant = ("torch", "") if self.plan.saved.is_tensor(node) else (origin.kind, origin.name)
        return Spec(library, *self.plan.saved.form(node), variant)

    def _fresh(self, field: Any, node: int, parameter: Any, siblings: set[Shape]) -> tuple[Spec, Any]:
        """What to expect of state that does not exist yet, judging by its parameter; and what to place it like."""
        saved, torch = self._as_saved(node), sys.modules["torch"]
        if field == "step" or saved.library != "torch" or torch.nn.parameter.is_lazy(parameter):
            return saved, None
        wanted = specs.spec_of(parameter, "torch")
        if field not in _ELEMENTWISE and (not saved.shape or saved.shape != wanted.shape):
            # Factored and flattened state, as in Adafactor and L-BFGS, has shapes of its own.
            factored = all(have in (1, want) for have, want in zip(saved.shape, wanted.shape))
            if factored or wanted.shape in siblings or len(saved.shape) != len(wanted.shape):
                return saved, None
            if saved.shape == (sum(each.numel() for each in self.parameters),):
                return saved, None
        # Unless the optimizer has its own way, torch would cast the state to the parameter's dtype in silence.
        casts = type(self.optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        return wanted if casts and parameter.is_floating_point() else wanted._replace(dtype=saved.dtype), parameter

    def _groups(self) -> None:
        theirs, ours, findings = self.theirs["param_groups"], self.ours["param_groups"], self.findings
        findings.check_length(self._at("param_groups"), len(theirs), len(ours))
        for number, (saved, group) in enumerate(zip(theirs, ours)):
            for key, value in saved.items():
                if isinstance(value, _Stored) and libraries.library_of(type(group.get(key))) == "torch":
                    name, spec = self._at("param_groups", number, key), specs.spec_of(group[key], "torch")
                    self.fills[value.node] = self.plan.fill(name, value.node, spec, group[key])
            findings.loaded += [self._at("param_groups", number, key) for key in _settings(saved)]
            lacking = (key for key in group if key not in saved and key not in _OWN)
            findings.missing += [(self._at("param_groups", number, key), None) for key in lacking]

    def _state(self, keep: Keep) -> dict[str, Any]:
        """The argument for `load_state_dict`, numbered as the live optimizer numbers its parameters."""
        tensors = [fill and fill.tensor for fill in map(self.fills.__getitem__, self.tensors)]
        saved = build(self.plan.saved.tree.subtree(self.source), tensors, libraries.NAMES)
        entries, keys = saved.get("state", {}), {key for key, _, _ in self.saved_members}
        state = {key: keep(entry) for key, entry in self.ours["state"].items() if key not in self.sources}
        state |= {key: entry for key, entry in entries.items() if key not in keys}
        for key, source in self.sources.items():
            if entry := entries.get(source):
                state[key] = entry
                for field, value in self.ours["state"].get(key, {}).items() if isinstance(entry, dict) else ():
                    if field not in entry:
                        entry[field] = keep(value)
        groups = [dict(group) for group in self.ours["param_groups"]]
        for group, saved_group in zip(groups, saved["param_groups"]):
            group.update(_settings(saved_group))
        return {**self.ours, **saved, "state": state, "param_groups": groups}


def _settings(group: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in group.items() if key not in _OWN and not isinstance(value, Placeholder)}
