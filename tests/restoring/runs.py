"""Small training runs. Each has `start(seed)`, which makes the state, and `step(state)`, which returns the next."""

import hashlib
import random

import numpy as np

import nestsave


def torch_run():
    import torch
    from torch import nn

    def start(seed):
        torch.manual_seed(seed)
        random.seed(seed)
        model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 1))
        opt = torch.optim.AdamW(model.parameters(), 0.01)
        sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=20)
        return {"model": model, "opt": opt, "sched": sched, "rng": [torch.default_generator, random], "step": 0}

    def step(state):
        x = torch.randn(8, 4) * random.random()
        state["opt"].zero_grad()
        (state["model"](x) - x.sum(1, keepdim=True)).square().mean().backward()
        state["opt"].step()
        state["sched"].step()
        state["step"] += 1
        return state

    return start, step, True


def linen_run():
    import flax.linen as nn
    import jax
    import optax
    from flax.training.train_state import TrainState

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.Dropout(0.3, deterministic=False)(nn.relu(nn.Dense(16)(x))))

    def start(seed):
        key = jax.random.key(seed)
        params = Net().init(key, np.ones((1, 4), np.float32))["params"]
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.05, 20)))
        return {"train": TrainState.create(apply_fn=Net().apply, params=params, tx=tx), "key": key}

    @jax.jit
    def step(state):
        train, (key, data, dropout) = state["train"], jax.random.split(state["key"], 3)
        x = jax.random.normal(data, (8, 4))

        def loss(params):
            return ((train.apply_fn({"params": params}, x, rngs={"dropout": dropout})[:, 0] - x.sum(1)) ** 2).mean()

        return {"train": train.apply_gradients(grads=jax.grad(loss)(train.params)), "key": key}

    return start, step, False


def nnx_run():
    import optax
    from flax import nnx

    def start(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(4, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.relu, nnx.Dropout(0.3, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Linear(16, 1, rngs=rngs))
        opt = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(0.05, 20)), wrt=nnx.Param)
        return {"model": model, "opt": opt, "data": np.random.default_rng(seed)}

    @nnx.jit
    def update(model, opt, x):
        opt.update(model, nnx.grad(lambda model: ((model(x)[:, 0] - x.sum(1)) ** 2).mean())(model))

    def step(state):
        update(state["model"], state["opt"], state["data"].standard_normal((8, 4), np.float32))
        return state

    return start, step, True


def equinox_run():
    import equinox as eqx
    import jax
    import optax

    tx = optax.adamw(0.01)

    def start(seed):
        first, last, key = jax.random.split(jax.random.key(seed), 3)
        norm = eqx.nn.BatchNorm(16, "batch", mode="batch")
        layers = [eqx.nn.Linear(4, 16, key=first), norm, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.3)]
        model, stats = eqx.nn.make_with_state(eqx.nn.Sequential)([*layers, eqx.nn.Linear(16, 1, key=last)])
        return {"model": model, "stats": stats, "opt": tx.init(eqx.filter(model, eqx.is_array)), "key": key}

    @eqx.filter_jit
    def step(state):
        key, data, dropout = jax.random.split(state["key"], 3)
        x = jax.random.normal(data, (8, 4))

        def loss(model):
            apply = jax.vmap(lambda x, key: model(x, state["stats"], key=key), out_axes=(0, None), axis_name="batch")
            y, stats = apply(x, jax.random.split(dropout, 8))
            return ((y[:, 0] - x.sum(1)) ** 2).mean(), stats

        grads, stats = eqx.filter_grad(loss, has_aux=True)(state["model"])
        updates, opt = tx.update(grads, state["opt"], eqx.filter(state["model"], eqx.is_array))
        return {"model": eqx.apply_updates(state["model"], updates), "stats": stats, "opt": opt, "key": key}

    return start, step, False


RUNS = {"torch": torch_run, "linen": linen_run, "nnx": nnx_run, "equinox": equinox_run}


def trained(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def digest(state, path):
    """Saving is deterministic, so equal files mean equal bits in every weight, moment and generator."""
    nestsave.save(path, state, durable=False)
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def resume(name, path):
    start, step, in_place = RUNS[name]()
    state = start(seed=1)
    if in_place:
        nestsave.load_into(path, state)
    else:
        state = nestsave.load(path, like=state)
    return digest(trained(step, state, 4), path + ".resumed")
