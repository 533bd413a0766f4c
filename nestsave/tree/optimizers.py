"""Record where a torch optimizer's parameters are, since its own state knows them only by position."""

from collections.abc import Hashable
from typing import Any

from nestsave.tree import classes, paths
from nestsave.tree.nodes import TENSOR, VALUE, Tree, Type

PARAMETER_PATHS = "parameter_paths"
_TUPLE = Type(VALUE, "builtin", "builtins.tuple")


def is_optimizer(value: Any) -> bool:
    return classes.is_a(type(value), "torch.optim", "Optimizer")


def is_module(value: Any) -> bool:
    return classes.is_a(type(value), "torch.nn", "Module")


def is_distributed(tensor: Any) -> bool:
    return classes.is_a(type(tensor), "torch.distributed.tensor", "DTensor")


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def view_of(tensor: Any) -> Hashable:
    """Equal for a torch parameter and the entry of a state dict that shows it, also on the meta device."""
    if is_distributed(tensor):
        tensor = tensor._local_tensor
    try:
        place = tensor.data_ptr() if tensor.numel() and not tensor.is_meta else 0
        place = place or (tensor.untyped_storage()._cdata, tensor.storage_offset())
        return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
    except (RuntimeError, ValueError):  # it is uninitialized, or has no storage of its own
        return id(tensor)


def with_parameter_paths(tree: Tree, stateful: dict[int, Any]) -> Tree:
    """Give each optimizer whose parameters are in the tree an attribute: the path of each, or None."""
    if not (optimizers := [node for node, value in stateful.items() if is_optimizer(value)]):
        return tree
    held = tree.where(lambda origin: origin[:2] == (TENSOR, "torch"))
    owned = {node for optimizer in optimizers for node in tree.among(held, optimizer)}
    nodes = {view_of(tree.payloads[node]): node for node in reversed(held) if node not in owned}
    finder, schema, types, payloads = paths.Paths(tree), tree.schema.copy(), tree.types.copy(), tree.payloads.copy()
    added = []
    for optimizer in optimizers:
        found = [nodes.get(view_of(parameter)) for parameter in parameters(stateful[optimizer])]
        if any(found):
            types[optimizer] = len(schema)
            schema.append(tree.type(optimizer)._replace(attributes=(PARAMETER_PATHS,)))
            added.append((tree.ends[optimizer], [node and paths.join(finder.of(node) or ()) for node in found]))
    for end, payload in sorted(added, key=lambda entry: -entry[0]):
        types.insert(end, len(schema))
        payloads.insert(end, payload)
    return Tree([*schema, _TUPLE], types, payloads)
