"""Block scales the plain way, a shard at a time: python convert_peer.py IN_DIR OUT_DIR DEVICE."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def main() -> None:
    source, target, device = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    target.mkdir()
    weight_map: dict[str, str] = {}
    for shard in sorted(source.glob("*.safetensors")):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, cols = tensors[name].shape
            blocks = tensors[name].to(device).float().view(rows // 128, 128, cols // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(rows, cols).cpu()
            tensors[name + "_scale_inv"] = scales.view(rows // 128, cols // 128).cpu()
        save_file(tensors, target / shard.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard.name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (target / "config.json").write_text(json.dumps(config))
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


if __name__ == "__main__":
    main()
