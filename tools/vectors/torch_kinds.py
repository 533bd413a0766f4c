"""A save with each kind of the registry that needs torch."""

from pathlib import Path

import torch

import nestsave


def torch_kinds(path: Path) -> None:
    model = torch.nn.Linear(2, 1, bias=False)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]])})
    dense = torch.tensor([[0.0, 1.0], [2.0, 0.0]])
    state = {
        "tensors": [
            torch.tensor([1.5, -2], dtype=torch.bfloat16),
            torch.tensor([1.0], requires_grad=True),
            torch.nn.Parameter(torch.tensor([2.0]), requires_grad=False),
            torch.nn.Parameter(torch.tensor([3.0])),
        ],
        "sparse": [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
            dense.to_sparse_bsr((1, 1)),
            dense.to_sparse_bsc((1, 1)),
        ],
        "values": [torch.float16, torch.strided, torch.channels_last, torch.device("cuda:1"), torch.Size([2, 3])],
        "generator": torch.Generator().manual_seed(5),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.5),
    }
    nestsave.save(path, state)
