import torch

from nestsave.tree.erase import erase
from nestsave.tree.paths import Paths


def test_an_optimizer_records_the_paths_of_parameters_that_are_saved_with_it():
    model, outsider = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.Parameter(torch.ones(1))
    first, second = (torch.optim.Adam(each) for each in ([model[0].bias, outsider], [model[0].weight]))
    tree = erase({"opts": [first, second], "model": model})
    recorded = [tree.payloads[Paths(tree).find(f"opts/{n}/parameter_paths")] for n in (0, 1)]
    assert recorded == [["model/0.bias", None], ["model/0.weight"]]
    assert not Paths(erase(first)).has("parameter_paths")
