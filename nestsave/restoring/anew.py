"""Carry out a plan in new objects that are like the template's."""

import copy
import sys
import warnings
from typing import Any

from nestsave.restoring.in_place import check_loadable, load_state
from nestsave.restoring.plan import Plan
from nestsave.restoring.target import Role
from nestsave.restoring.transfer import Transfer
from nestsave.text import listing, plain
from nestsave.tree import optimizers, pytrees
from nestsave.tree.live import is_ordinary


def restore(plan: Plan, transfer: Transfer) -> Any:
    target, live = plan.target, plan.target.live
    plan.check(transfer)
    check_loadable(target)
    leaves = plan.values | plan.load_adopted(transfer)
    transfer.run(plan.fills)

    copies = _Copies(plan)
    in_torch = (node for node in live.tree.where(lambda origin: origin.kind == "torch") if node in plan.tensors)
    dressed = {node: copies.dressed(live.objects[node], plan.tensors[node].tensor) for node in in_torch}
    leaves |= plan.filled(copies.of)
    leaves |= dressed
    kept = [node for node in target.having(Role.TENSOR) if node not in leaves]
    for node in kept:
        # An object may adopt the tensors of its state, and would then share those that are kept with the template.
        if node in target.owners and target.tree.type(node).kind != "jax":
            leaves[node] = copies.of(live[node])
    special = {"variable": copies.variable}
    for node in target.stateful:
        state = live.rebuilt(leaves, node + 1, special)
        if pytrees.is_graph_node(type(live[node])):
            nnx = sys.modules["flax.nnx"]
            leaves[node] = nnx.merge(nnx.graphdef(live[node]), state)
        else:
            leaves[node] = copies.of(live[node])
            load_state(target, node, leaves[node], state)
    leaves |= {node: copies.made(live[node]) for node in kept if node not in leaves}
    if empty := [plain(plan.findings.names.text(name)) for name, buffer in target.outside_state() if buffer.is_meta]:
        problem = f"these buffers are outside state_dict(), so they stay on the meta device: {listing(empty)}"
        warnings.warn(f"{transfer.checkpoint.name}: {problem}", stacklevel=3)
    return live.rebuilt(leaves, 0, special)


class _Copies:
    """Copies of the template's objects that refer to each other, and to the loaded tensors, as the originals do."""

    def __init__(self, plan: Plan) -> None:
        self._live = live = plan.target.live
        self._memo: dict[int, Any] = {}
        if modules := list(filter(optimizers.is_module, map(live.__getitem__, plan.target.stateful))):
            loaded = {live.tie(node): fill.tensor for node, fill in plan.tensors.items()}
            for tensor in (tensor for module in modules for tensor in (*module.parameters(), *module.buffers())):
                if (new := loaded.get(optimizers.view_of(tensor))) is not None and is_ordinary(type(tensor)):
                    self.dressed(tensor, new)

    def of(self, original: Any) -> Any:
        made = copy.deepcopy(original, self._memo)
        if optimizers.is_optimizer(made):
            # Torch copies only three attributes. A scheduler's wrapper of `step` is bound to the original.
            for name in vars(original).keys() - vars(made).keys() - {"step"}:
                vars(made)[name] = copy.deepcopy(vars(original)[name], self._memo)
        return made

    def made(self, original: Any) -> Any:
        """The copy of something, if copying another object has made one."""
        return self._memo.get(id(original), original)

    def dressed(self, old: Any, new: Any) -> Any:
        """A loaded tensor as a parameter, or as needing gradients, if the template's is."""
        if id(old) not in self._memo:
            torch = sys.modules["torch"]
            if type(old) is not torch.Tensor and isinstance(old, torch.nn.Parameter):  # the second test is slow
                new = torch.nn.Parameter(new, old.requires_grad)
            elif old.requires_grad:
                new = new.detach().requires_grad_()
            if is_ordinary(type(old)) and vars(old):
                vars(new).update(vars(old))
            self._memo[id(old)] = new
        return self._memo[id(old)]

    def variable(self, node: int, children: list[Any]) -> Any:
        if id(self._live[node]) not in self._memo:
            self._memo[id(self._live[node])] = self._live.remake(node, children)
        return self._memo[id(self._live[node])]
