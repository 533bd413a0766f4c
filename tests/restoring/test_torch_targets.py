import collections
import concurrent.futures
import copy

import numpy as np
import pytest
import torch
import transformers
from support import assert_same, run
from torch import nn

import nestsave
from nestsave import MismatchError, UnsupportedTypeError


def net(*names, width=3):
    return nn.ModuleDict({name: nn.Linear(width, width) for name in names})


def step(model, opt):
    def loss():
        opt.zero_grad()
        total = sum((p * (1 + sum(map(ord, name)) % 7)).sin().sum() for name, p in sorted(model.named_parameters()))
        total.backward()
        return total

    opt.step(loss)


def pair(model, kind=torch.optim.AdamW, steps=0):
    state = {"model": model, "opt": kind(model.parameters())}
    for _ in range(steps):
        step(*state.values())
    return state


def moments(state):
    return {name: dict(state["opt"].state.get(p, {})) for name, p in sorted(state["model"].named_parameters())}


def test_a_module_is_filled_in_its_own_memory_and_then_told(path):
    source, model, calls = net("a"), net("a"), []
    model.register_load_state_dict_post_hook(lambda *_: calls.append(model.a.weight.clone()))
    address = model.a.weight.data_ptr()
    nestsave.save(path, source)
    nestsave.load_into(path, model)
    assert model.a.weight.data_ptr() == address and torch.equal(calls[0], source.a.weight)


@pytest.mark.parametrize("steps", [0, 1])
def test_optimizer_state_follows_its_parameter_when_layers_swap(path, steps):
    saved, target = pair(net("a", "b"), steps=2), pair(net("b", "a"), steps=steps)
    nestsave.save(path, {"run": saved})
    copied = nestsave.load(path, like=target, at="run")
    nestsave.load_into(path, target, at="run")
    for state in (saved, target, copied):
        step(*state.values())
    assert_same(moments(target), moments(saved))
    assert_same(moments(copied), moments(saved))


def test_optimizer_state_follows_renames_and_new_layers(path):
    saved = pair(net("old", "gone", "b"), steps=1)
    nestsave.save(path, saved)
    target = {"net": (model := net("b", "added", "new")), "adam": torch.optim.AdamW(model.parameters())}
    rename = {"^model/": "net/", "/old/": "/new/", "^opt/": "adam/"}
    report = nestsave.load_into(path, target, rename=rename, missing="keep", unexpected="ignore")
    assert_same(target["adam"].state[model.new.weight], saved["opt"].state[saved["model"].old.weight])
    assert model.added.weight not in target["adam"].state
    assert "adam/state/2" in report.missing and "adam/state/3" in report.unexpected


def test_optimizer_state_follows_renumbering(path):
    saved = pair(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), steps=1)
    del saved["opt"].state[saved["model"][0].weight]
    nestsave.save(path, saved)
    target = pair(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    nestsave.load_into(path, target, renumber=True)
    assert_same(list(moments(target).values()), list(moments(saved).values()))


def test_an_optimizer_alone_follows_the_names_it_was_given(path):
    saved, target = ({"model": m, "opt": torch.optim.Adam(m.named_parameters())} for m in (net(*"ab"), net(*"ba")))
    step(*saved.values())
    nestsave.save(path, saved["opt"])
    nestsave.load_into(path, target["opt"])
    assert_same(moments(target), moments(saved))


def test_a_fresh_optimizer_is_checked_against_its_parameters(path):
    nestsave.save(path, pair(net("a", width=2), steps=1)["opt"])
    for model, message in (
        (net("a"), r"state/0/exp_avg +file \(2, 2\), target \(3, 3\)"),
        (net("a", width=2).double(), "file float32, target float64"),
        (net("a", "b", width=2), "file 2, target 4"),
    ):
        opt = pair(model)["opt"]
        with pytest.raises(MismatchError, match=message):
            nestsave.load_into(path, opt)
        assert not opt.state
    assert "param_groups/0/momentum" in nestsave.compare(path, pair(net("a", width=2), torch.optim.SGD)["opt"]).missing


def test_another_class_of_optimizer_is_listed(path):
    nestsave.save(path, pair(net("a")))
    assert nestsave.compare(path, pair(net("a"), torch.optim.Adam)).static["opt"][1:3] == ("AdamW", "Adam")


def test_a_model_alone_is_pointed_to_its_part_of_the_file(path):
    nestsave.save(path, pair(net("a")))
    with pytest.raises(MismatchError, match='at="model" takes only that part'):
        nestsave.load_into(path, net("a"))


def test_a_parameter_in_another_group_is_a_mismatch(path):
    def grouped(*names):
        model = net("a", "b")
        return [model, torch.optim.SGD([{"params": model[name].parameters()} for name in names])]

    nestsave.save(path, grouped("a", "b"))
    with pytest.raises(MismatchError, match="4 in another parameter group"):
        nestsave.load_into(path, grouped("b", "a"))


@pytest.mark.parametrize("name", "Adadelta Adafactor Adagrad Adam Adamax ASGD LBFGS NAdam RMSprop Rprop SGD".split())
def test_every_optimizer_goes_on_as_it_would_have(path, name):
    saved, target = (pair(net("a", "b"), getattr(torch.optim, name), steps) for steps in (2, 0))
    nestsave.save(path, saved)
    copied = nestsave.load(path, like=target)
    nestsave.load_into(path, target)
    for state in (saved, target, copied):
        step(*state.values())
        assert_same(state["model"].state_dict(), saved["model"].state_dict())


def test_going_back_to_before_the_first_step_clears_the_state(path):
    nestsave.save(path, state := pair(net("a")))
    step(*state.values())
    nestsave.load_into(path, state)
    assert not state["opt"].state


def test_schedulers_with_code_and_nested_state(path):
    def make():
        state, kinds = pair(net("a")), torch.optim.lr_scheduler
        inner = [kinds.LambdaLR(state["opt"], lambda n: 1 / (n + 1)), kinds.MultiStepLR(state["opt"], [2, 3])]
        return state | {"sched": kinds.SequentialLR(state["opt"], inner, [2]), "scaler": torch.amp.GradScaler("cpu")}

    def rates(state, count):
        return [
            (step(state["model"], state["opt"]), state["sched"].step(), state["sched"].get_last_lr())[2]
            for _ in range(count)
        ]

    rates(saved := make(), 1)
    nestsave.save(path, saved)
    nestsave.load_into(path, target := make())
    assert rates(target, 5) == rates(saved, 5)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1))


def test_an_omitted_weight_is_loaded_through_its_tie(path):
    source = gpt2()
    nestsave.save(path, source.transformer.state_dict())
    with torch.device("meta"):
        template = gpt2()
    rename = nestsave.compare(path, template).suggested_rename
    assert rename == {"^": "transformer/"}
    target = gpt2()
    assert "lm_head/weight" in nestsave.load_into(path, target, rename=rename).loaded
    for model in (target, nestsave.load(path, like=template, rename=rename)):
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_same(dict(model.named_parameters()), dict(source.named_parameters()))
    assert template.lm_head.weight.is_meta
    with pytest.raises(UnsupportedTypeError, match=r"meta tensor.*like="):
        nestsave.load_into(path, template, rename=rename)


def test_buffers_outside_the_state_are_listed(path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    nestsave.save(path, model := transformers.LlamaModel(config))
    report = nestsave.load_into(path, model)
    assert "rotary_emb/inv_freq" in report.not_restored and "not restored  rotary_emb/inv_freq" in str(report)
    with pytest.warns(UserWarning, match="meta device: rotary_emb/inv_freq"):
        nestsave.load(path, like=model.to("meta"))


def test_compile_gets_the_exact_rename_on_either_side(path):
    plain, compiled = pair(net("a", "b"), steps=1), pair(torch.compile(net("a", "b")), steps=1)
    for saved, target, rule in (
        (plain, compiled, 'rename={r"^model/": "model/_orig_mod/"}?'),
        (compiled, plain, 'rename={r"^model/_orig_mod/": "model/"}?'),
    ):
        nestsave.save(path, saved)
        with pytest.raises(MismatchError) as caught:
            nestsave.load_into(path, target)
        assert rule in str(caught.value)
        nestsave.load_into(path, target, rename=caught.value.report.suggested_rename)
        assert_same(list(moments(target).values()), list(moments(saved).values()))


def test_tensors_take_the_templates_library_class_and_layout(path):
    values = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    nestsave.save(path, [values] * 4)
    last = torch.zeros(1, 2, 3, 4).to(memory_format=torch.channels_last)
    template = [nn.Parameter(last.contiguous()), last, last.to("meta"), last.bfloat16()]
    loaded, expected = nestsave.load(path, like=template, cast=True), torch.from_numpy(values)
    assert_same(loaded, [nn.Parameter(expected), expected, expected, expected.bfloat16()])
    assert loaded[1].stride() == last.stride() and not last.any()
    nestsave.load_into(path, template[3], at="0", cast=True)
    assert_same(template[3], expected.bfloat16())


def test_kept_values_of_a_module_are_not_shared_with_the_template(path):
    nestsave.save(path, pair(net("a")))
    template = pair(net("a", "b"), steps=1)
    template["loose"] = template["model"].b.bias
    before = copy.deepcopy([template["model"].state_dict(), moments(template)])
    loaded = nestsave.load(path, like=template, missing="keep")
    assert torch.equal(loaded["model"].b.weight, template["model"].b.weight)
    assert loaded.pop("loose") is loaded["model"].b.bias
    step(**loaded)
    assert_same([template["model"].state_dict(), moments(template)], before)


def test_lazy_modules_extra_state_and_sparse_buffers(path):
    class Odd(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.lazy, self.extra = nn.LazyLinear(2), torch.ones(size)
            self.register_buffer("links", (torch.eye(3) * size).to_sparse())

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    source, target = Odd(5), Odd(0)
    source.lazy(torch.ones(3))
    nestsave.save(path, source)
    nestsave.load_into(path, target)
    assert_same([target.lazy.weight, target.extra], [source.lazy.weight, source.extra])
    assert_same(target.links.to_dense(), torch.eye(3) * 5)


def test_a_plain_load_gives_the_optimizers_own_state(path):
    nestsave.save(path, state := pair(net("a"), steps=1))
    assert_same(nestsave.load(path)["opt"], state["opt"].state_dict())
    assert isinstance(nestsave.load(path)["model"], collections.OrderedDict)


_RANK = """
    import sys, torch, nestsave
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard

    path, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", init_method=f"file://{path}.store", rank=rank, world_size=2)
    saved = nestsave.load(path)

    def net():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    report = nestsave.compare(path, nn.parallel.DistributedDataParallel(net()), at="model")
    assert report.suggested_rename == {"^": "module/"}, report

    model = fully_shard(net(), mesh=distributed.init_device_mesh("cpu", (2,)))
    opt = torch.optim.AdamW(model.parameters())
    nestsave.load_into(path, {"model": model, "opt": opt})
    for number, (name, parameter) in enumerate(model.named_parameters()):
        moment = opt.state[parameter]["exp_avg"]
        assert moment.placements == parameter.placements and moment.to_local().shape == parameter.to_local().shape
        assert torch.equal(parameter.full_tensor(), saved["model"][name])
        assert torch.equal(moment.full_tensor(), saved["opt"]["state"][number]["exp_avg"])
    model(torch.ones(2, 3)).sum().backward()
    opt.step()
    nestsave.load_into(path, {"model": model, "opt": opt})
    assert torch.equal(opt.state[model[0].weight]["exp_avg"].full_tensor(), saved["opt"]["state"][0]["exp_avg"])
    distributed.barrier()
    distributed.destroy_process_group()
    print("restored")
"""


def test_fsdp2_gets_sharded_weights_and_moments(path):
    nestsave.save(path, pair(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), steps=1))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(lambda rank: run(_RANK, path, rank, env={"GLOO_SOCKET_IFNAME": "lo"}), (0, 1))
        assert all("restored" in result.stdout for result in results)
