"""The state of a ResNet as Flux lays it out: nested named tuples and tuples, with random weights."""

from typing import Any

import numpy as np

import nestsave

Conv = nestsave.record("Conv", ["σ", "weight", "bias", "stride", "pad", "dilation", "groups"])
BatchNorm = nestsave.record(
    "BatchNorm", ["λ", "β", "γ", "μ", "σ²", "ϵ", "momentum", "affine", "track_stats", "active", "chs"]
)
Dense = nestsave.record("Dense", ["weight", "bias", "σ"])
Chain = nestsave.record("Chain", ["layers"])
Parallel = nestsave.record("Parallel", ["connection", "layers"])

RESNET_152 = (3, 8, 36, 3)


def resnet(blocks: tuple[int, ...] = RESNET_152, width: int = 64) -> Any:
    """`width` is the number of channels in the stem. The real model has 64."""
    generator = np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        return generator.standard_normal(shape, np.float32)

    def pair(kernel: int, inputs: int, outputs: int, stride: int = 1) -> tuple[Any, Any]:
        kernels = weights(kernel, kernel, inputs, outputs)
        vectors = (weights(outputs) for _ in range(4))
        return (
            Conv((), kernels, False, (stride, stride), (kernel // 2,) * 4, (1, 1), 1),
            BatchNorm((), *vectors, np.float32(1e-5), np.float32(0.1), True, True, None, outputs),
        )

    def block(inputs: int, inner: int, stride: int) -> Any:
        shortcut = Chain(pair(1, inputs, 4 * inner, stride)) if inputs != 4 * inner else ()
        layers = (*pair(1, inputs, inner), (), *pair(3, inner, inner, stride), (), *pair(1, inner, 4 * inner))
        return Parallel((), (shortcut, Chain(layers)))

    stages, channels = [Chain((*pair(7, 3, width, 2), ()))], width
    for number, count in enumerate(blocks):
        inner = width << number
        first = block(channels, inner, 2 if number else 1)
        channels = 4 * inner
        stages.append(Chain((first, *(block(channels, inner, 1) for _ in range(count - 1)))))
    return Chain((Chain(tuple(stages)), Chain(((), (), Dense(weights(1000, channels), weights(1000), ())))))
