import random

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, blocks, run

import nestsave

pytestmark = pytest.mark.filterwarnings("ignore:.*(ComplexHalf|Sparse|quantize).*")
DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]


@pytest.mark.parametrize("name", DTYPES)
def test_dtype(again, compression, name):
    data = torch.randint(0, 2 if name == "bool" else 256, (64, 64), dtype=torch.uint8).view(getattr(torch, name))
    state = [data, data[0, 0], data[:0], data[1:, 1]]
    assert_same(again(state, compression=compression), state)


def test_lazy_views_give_the_values_that_torch_shows(again):
    z = torch.randn(5, 7, dtype=torch.complex64)
    state = [z, z.conj(), z.conj().imag, z.imag, z.T, z[0].expand(3, 7), z.conj()[0, 0]]
    state.append(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
    assert_same(again(state, chunk_bytes=24), state)


def test_parameters_grads_and_everyday_values(again):
    state = [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), False), torch.tensor(1)]
    state += [state[0] * 2, torch.bfloat16, torch.device("cuda:1"), torch.Size([1, 2]), torch.__version__]
    assert_same(again(state), state)


def test_ties_survive_a_state_dict(again, path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    state, parameter = again([model, model[0].weight])
    assert state["0.weight"] is state["1.weight"]
    assert type(parameter) is torch.nn.Parameter
    assert parameter.data_ptr() == state["0.weight"].data_ptr()
    assert len(blocks(path)) == 1


def test_saving_leaves_a_tensor_resizable(again):
    tensor = torch.ones(2)
    again(tensor)
    assert tensor.resize_(1000).shape == (1000,)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse(again, layout):
    tensor = torch.eye(4).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None
    )
    loaded = again(tensor.requires_grad_())
    assert (loaded.layout, loaded.requires_grad) == (tensor.layout, True)
    assert torch.equal(loaded.detach().to_dense(), torch.eye(4))


def test_uncoalesced_stays_so(again):
    loaded = again(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)))
    assert (loaded.is_coalesced(), loaded._values().tolist()) == (False, [1.0, 2.0])


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (torch.nn.UninitializedParameter, "uninitialized"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: (tensor := torch.ones(9), tensor.untyped_storage().resize_(0))[0], "freed"),
    ],
)
def test_tensor_without_plain_values_is_refused_by_path(path, make, reason):
    with pytest.raises(nestsave.UnsupportedTypeError, match=f"cannot save m/w .*{reason}"):
        nestsave.save(path, {"m": {"w": make()}})


def test_pooled_tensors_have_their_own_storage(again):
    loaded = again([torch.get_rng_state() for _ in range(300)])
    assert all(tensor.storage_offset() == 0 and tensor.untyped_storage().nbytes() == len(tensor) for tensor in loaded)
    torch.set_rng_state(loaded[7])


def test_to_changes_the_library_and_no_value(again):
    assert_same(again(torch.ones(2, dtype=torch.bfloat16), to="numpy"), np.ones(2, ml_dtypes.bfloat16))
    with pytest.warns(UserWarning, match="torch cannot hold <U1.*: 1$"):
        assert_same(again([np.ones(2, np.int8), np.array(["a"])], to="torch"), [torch.ones(2).char(), np.array(["a"])])
    with pytest.raises(ValueError, match="'numpy', 'torch'"):
        again(1, to="tensorflow")


def test_without_torch_tensors_load_as_numpy_with_one_warning(path):
    nestsave.save(path, [torch.ones(2), torch.nn.Parameter(torch.ones(2)), torch.float16])
    code = """
        import sys, warnings
        sys.modules["torch"] = None
        import nestsave
        with warnings.catch_warnings(record=True) as caught:
            loaded = nestsave.load(sys.argv[1])
        print(len(caught), caught[0].message, [type(value).__name__ for value in loaded[:2]])
        nestsave.save(sys.argv[1], loaded)
    """
    output = run(code, path).stdout
    assert output.startswith("1 ")
    assert "torch is not installed" in output
    assert "['ndarray', 'ndarray']" in output
    assert nestsave.load(path)[2] is torch.float16


def test_bfloat16_needs_no_slow_import(path):
    code = """
        import nestsave, sys, torch
        nestsave.save(sys.argv[1], torch.ones(2, dtype=torch.bfloat16))
        assert nestsave.load(sys.argv[1]).dtype == torch.bfloat16
        assert "ml_dtypes" not in sys.modules
    """
    run(code, path)


def test_training_resumes_bit_for_bit(again):
    def start():
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "opt": optimizer, "sched": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])}

    def train(run, data):
        for _ in range(3):
            run["model"](torch.randn(5, 4, generator=data)).square().mean().backward()
            run["opt"].step()
            run["opt"].zero_grad()
            run["sched"].step()

    first, data = start(), torch.Generator().manual_seed(1)
    train(first, data)
    loaded = again(first | {"rng": torch.get_rng_state(), "data": data, "python": random.getstate()})
    assert loaded["model"]._metadata == first["model"].state_dict()._metadata
    train(first, data)
    second = start()
    for name, part in second.items():
        part.load_state_dict(loaded[name])
    torch.set_rng_state(loaded["rng"])
    train(second, loaded["data"])
    for name in first:
        assert_same(second[name].state_dict(), first[name].state_dict())


def test_a_tensor_of_zeros_without_memory(again, path):
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    assert gradient.data_ptr() == 0
    assert again([gradient])[0].tolist() == [0, 0, 0]
    with pytest.raises(nestsave.UnsupportedTypeError, match="no memory"):
        nestsave.load_into(path, [gradient])


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[3:]], ids=["whole", "transposed", "end"])
def test_a_storage_that_was_cut_short_is_neither_read_nor_written(path, view):
    nestsave.save(path, [tensor := view(torch.ones(4, 5))])
    tensor.untyped_storage().resize_(4 * 5 * 4 - 1)
    for action in (nestsave.save, nestsave.load_into):
        with pytest.raises(nestsave.UnsupportedTypeError, match="cut short"):
            action(path, [tensor])
