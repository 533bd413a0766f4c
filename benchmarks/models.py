"""The states that are measured."""

import functools
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "flan-t5-small": "google/flan-t5-small",
    "whisper-tiny": "openai/whisper-tiny",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}


def mapped(model: str) -> dict[str, Any]:
    return load_file(hf_hub_download(MODELS[model], "model.safetensors"))


@functools.cache
def weights(model: str) -> dict[str, Any]:
    return {name: tensor.clone() for name, tensor in mapped(model).items()}


def tiny(count: int) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    return {f"layer{n}.weight": generator.standard_normal((4, 4), np.float32) for n in range(count)}


@functools.cache
def trained_gpt2() -> tuple[Any, Any]:
    """GPT-2 and its AdamW optimizer, after three steps on this project's own source text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODELS["GPT-2"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with open(__file__) as source:
        tokens = AutoTokenizer.from_pretrained(MODELS["GPT-2"])(source.read(), return_tensors="pt").input_ids
    for batch in tokens[0, :384].view(3, 1, 128):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def adamw_moments() -> dict[str, Any]:
    state = trained_gpt2()[1].state_dict()["state"]
    return {f"{number}.{name}": tensor for number, entry in state.items() for name, tensor in entry.items()}
