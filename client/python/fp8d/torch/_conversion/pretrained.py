"""Loads an FP8 checkpoint of transformers as a frozen FP8 base."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._conversion import choice
from fp8d.torch._conversion.convert import convert
from fp8d.torch._experts.loading import load_stacks
from fp8d.torch._frozen.stored_scales import SCALES, Unread, take_scales
from fp8d.torch._frozen.weight import FrozenWeight, Stored

# What an inference engine needs for its activations and its cache.
_FOR_SERVING = re.compile(r"\.(input_scale|activation_scale|[qkv]_scale|kv_scale|prob_scale)$")
# By the number of dimensions of a weight's scales, the recipe whose products take them.
_RECIPES = ("delayed", "rowwise", "blockwise")


def load_pretrained(
    folder: str | os.PathLike[str],
    session: fp8d.Session | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | Literal["auto"] = "auto",
    attn_implementation: str | None = None,
    **options: Any,
) -> nn.Module:
    """The model of an FP8 checkpoint, converted, in `eval()` and with every parameter frozen.

    Its FP8 weights keep their stored bytes and scales, and are never widened.

    Args:
        folder: Or a model's name on the Hugging Face Hub.
        dtype: Of the other parameters, and of the activations; the checkpoint's by default.
        attn_implementation: As in transformers.
        options: For `convert`.
    """
    import huggingface_hub

    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(
            str(folder), allow_patterns=["*.json", "*.safetensors"]
        )
    try:
        model: nn.Module = _empty_model(
            Path(folder), None if dtype == "auto" else dtype, attn_implementation
        )
        _load(model, Path(folder), torch.device(device or torch.get_default_device()))
    except ValueError as error:
        raise fp8d.InvalidArgumentError(f"{folder}: {error}") from None
    recipes = {
        name.rpartition(".")[0]: options.get("recipe") or _recipe_for(p.stored)
        for name, p in model.named_parameters()
        if isinstance(p, FrozenWeight)
    }
    by_default = choice.wide_by_default(model)
    for name, layer in choice.layers_in(model):
        if name not in recipes and name not in by_default:
            choice.REFUSED[layer] = "its checkpoint holds it wide"
    options.update(recipe=recipes, frozen="fp8")
    return convert(model, session, **options)


def _recipe_for(stored: Stored) -> str:
    is_stack = stored.payload.ndim == 3
    return _RECIPES[stored.scale_inv.ndim - is_stack]


def _load(model: nn.Module, folder: Path, device: torch.device) -> None:
    expected = model.state_dict()
    with _readers(folder) as readers:
        names = _own_names(model, readers)
        left = {names[key]: read for key, read in readers.items()}
        load_stacks(model, left, device)
        found = {}
        for name in [name for name in expected if name in left]:
            tensor = left.pop(name)()
            if tensor.shape != expected[name].shape:
                raise ValueError(
                    f'"{name}" is {list(tensor.shape)}, but the model needs '
                    f"{list(expected[name].shape)}"
                )
            if tensor.element_size() == 1 and expected[name].is_floating_point():
                _freeze(model, name, tensor.to(device), left)
            else:
                found[name] = tensor.to(device, _dtype_for(model, name, expected[name]))
    if not any(isinstance(p, FrozenWeight) for p in model.parameters()):
        raise ValueError(
            'it has no FP8 weight; load it with transformers, and convert it with frozen="fp8"'
        )
    model.load_state_dict(found, strict=False, assign=True)
    _tie_missing(model)
    _check_complete(model, left)
    model.requires_grad_(False).to(device).eval()


def _dtype_for(model: Any, name: str, empty: Tensor) -> torch.dtype:
    """transformers keeps some tensors in fp32, such as a bias that decides between experts."""
    from transformers import core_model_loading

    if kept := list(model._get_dtype_plan(model.config.dtype)):
        patterns, *_ = core_model_loading.build_glob_alternation(kept)
        if empty.is_floating_point() and patterns.search(name):
            return torch.float32
    return empty.dtype


def _empty_model(folder: Path, dtype: torch.dtype | None, attention: str | None) -> Any:
    """Its parameters take no memory."""
    import accelerate
    import transformers

    if not (folder / "config.json").is_file():
        raise ValueError("it has no config.json")
    config = transformers.AutoConfig.from_pretrained(folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    [name, *_] = config.architectures or ["no class"]
    if not hasattr(transformers, name):
        raise ValueError(f"its config.json names {name}, which transformers does not have")
    dtype = dtype or config.dtype
    with accelerate.init_empty_weights():
        model = getattr(transformers, name)._from_config(
            config,
            attn_implementation=attention,
            dtype=dtype if dtype and dtype.itemsize > 1 else torch.bfloat16,
        )
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


@contextlib.contextmanager
def _readers(folder: Path) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """By each stored tensor's name, a function that reads it."""
    import safetensors

    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").is_file():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    with contextlib.ExitStack() as opened:
        readers: dict[str, Callable[[], Tensor]] = {}
        for name in sorted(files):
            try:
                file = opened.enter_context(safetensors.safe_open(folder / name, "pt"))
            except (OSError, safetensors.SafetensorError) as error:
                raise ValueError(f"{name} cannot be read: {error}") from None
            keys = file.keys()
            readers |= {key: functools.partial(_read, file, key) for key in keys}
        yield readers


def _read(file: Any, key: str) -> Tensor:
    """A copy, since the file is mapped and may be written again."""
    tensor: Tensor = file.get_tensor(key).clone()
    return tensor


def _own_names(model: Any, stored: Mapping[str, object]) -> dict[str, str]:
    """What transformers renames each stored tensor to. A scale goes with its weight."""
    from transformers import conversion_mapping, core_model_loading

    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, core_model_loading.WeightRenaming)]
    expected, names = model.state_dict(), {}
    for key in stored:
        module, _, last = key.rpartition(".")
        source = f"{module}.weight" if last in SCALES else key
        own, _ = core_model_loading.rename_source_key(
            source, renamings, [], model.base_model_prefix, expected
        )
        names[key] = own.removesuffix("weight") + last if last in SCALES else own
    return names


def _freeze(model: nn.Module, name: str, payload: Tensor, left: Unread) -> None:
    """It takes the weight's scales from `left`."""
    layer = model.get_submodule(name.rpartition(".")[0])
    if payload.dtype != torch.float8_e4m3fn or type(layer) is not nn.Linear:
        raise ValueError(
            f'"{name}" is {payload.dtype} in a {type(layer).__name__}, but only float8_e4m3fn in a '
            "Linear is loaded; `fp8ctl convert --scheme bf16` widens it"
        )
    scales = take_scales(name, payload.shape, left).to(payload.device)
    stored = Stored(payload.view(torch.uint8), scales, layer.weight.dtype)
    layer._parameters["weight"] = FrozenWeight(stored)  # type: ignore[assignment]


def _tie_missing(model: Any) -> None:
    """A checkpoint holds one of each set of tied weights."""
    for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        empty, held = sorted(pair, key=lambda name: not model.get_parameter(name).is_meta)
        if model.get_parameter(empty).is_meta:
            owner, _, last = empty.rpartition(".")
            model.get_submodule(owner)._parameters[last] = model.get_parameter(held)


def _check_complete(model: Any, left: Mapping[str, object]) -> None:
    ignored = [_FOR_SERVING, *(model._keys_to_ignore_on_load_unexpected or ())]
    unexpected = [key for key in left if not any(re.search(each, key) for each in ignored)]
    missing = [name for name, p in model.named_parameters() if p.is_meta]
    for keys, fault in ((missing, "it lacks"), (unexpected, "the model has no place for")):
        if keys:
            raise ValueError(f'{fault} "{keys[0]}", and {len(keys) - 1} more tensors')
