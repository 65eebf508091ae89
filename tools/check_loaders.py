"""Converts a real model, loads each result in transformers, and compares perplexities.

It is not part of CI, since it downloads a model and needs tools/requirements-loaders.txt.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

TEXT = Path(__file__).with_name("check_loaders.txt")
PROMPT = "The capital of France is"
# For the schemes that transformers has a loader for.
TOLERANCE = 0.02


def fp8ctl(*args: str | Path) -> Any:
    program = Path(os.environ["FP8D_BIN_DIR"], "fp8ctl")
    output = subprocess.run([program, "--json", *args], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output)


def evaluate(folder: Path, args: argparse.Namespace) -> tuple[float, str]:
    """The perplexity and, with --generate, a greedy continuation of the prompt."""
    library: Any = transformers
    tokenizer = library.AutoTokenizer.from_pretrained(folder)
    model, loading = library.AutoModelForCausalLM.from_pretrained(
        folder, device_map=args.device, dtype=args.dtype, output_loading_info=True
    )
    if any(loading.values()):
        raise AssertionError(f"{folder.name} did not load whole: {loading}")
    with torch.no_grad():
        ids = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids.to(args.device)
        perplexity = math.exp(model(ids, labels=ids).loss)
        if not args.generate:
            return perplexity, ""
        prompt = tokenizer(PROMPT, return_tensors="pt").to(args.device)
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    return perplexity, repr(tokenizer.decode(tokens[0]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="or a folder"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="auto", help="the type that the model runs in")
    parser.add_argument("--generate", action="store_true", help="also continue a prompt")
    args = parser.parse_args()
    source = Path(args.model)
    if not source.is_dir():
        wanted = ["*.json", "*.txt", "*.model", "model*.safetensors"]
        source = Path(snapshot_download(args.model, allow_patterns=wanted))

    original, text = evaluate(source, args)
    print(f"original: perplexity {original:.3f} {text}", flush=True)
    passed = True
    for scheme in ("channel", "block", "tensor"):
        with tempfile.TemporaryDirectory() as scratch:
            folder, how = Path(scratch, scheme), "as FP8"
            report = fp8ctl("convert", source, folder, "--scheme", scheme, "--device", args.device)
            fp8ctl("verify", source, folder)
            result = None
            # transformers has no loader for tensor scales, and reads partial blocks only on a GPU.
            partial = any("is partial" in warning for warning in report["warnings"])
            if scheme != "tensor" and not (partial and args.device == "cpu"):
                try:
                    result = evaluate(folder, args)
                except ImportError as error:
                    print(f"{scheme}: NOT LOADED, for want of a package: {error}", flush=True)
                    passed = False
            if result is None:
                fp8ctl("convert", folder, Path(scratch, "back"), "--scheme", "bf16")
                result, how = evaluate(Path(scratch, "back"), args), "converted back to bf16"
        perplexity, text = result
        change = perplexity / original - 1
        print(f"{scheme}, {how}: perplexity {perplexity:.3f} ({change:+.2%}) {text}", flush=True)
        passed &= scheme == "tensor" or abs(change) <= TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
