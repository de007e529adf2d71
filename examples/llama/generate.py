"""python examples/llama/generate.py "Hello, I am" --max-new-tokens 20"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from generation import Config, main  # noqa: E402

KEYS = {
    "LAYERS": "num_hidden_layers",
    "D": "hidden_size",
    "HIDDEN": "intermediate_size",
    "HEADS": "num_attention_heads",
    "VOCABULARY": "vocab_size",
    "EPSILON": "rms_norm_eps",
}
SCALING_KEYS = {
    "ROPE_FACTOR": "factor",
    "ROPE_LOW": "low_freq_factor",
    "ROPE_HIGH": "high_freq_factor",
    "ROPE_POSITIONS": "original_max_position_embeddings",
}
REQUIRED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
CACHE_STEP = 1024  # the cache grows in steps, so that most texts share one build


def rope_constants(config: Config) -> Config:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        sys.exit(f"error: llama.tg does not have rotary embeddings of the type {kind}")
    scaling = {name: rope[key] for name, key in SCALING_KEYS.items()} if kind == "llama3" else {"ROPE_FACTOR": 1.0}
    return {"ROPE_THETA": float(rope["rope_theta"]), **scaling}


def constants(config: Config, length: int) -> Config:
    for key, value in REQUIRED.items():
        if config.get(key, value) != value:
            sys.exit(f"error: llama.tg needs {key} = {value}, but the model has {config[key]}")
    sizes = {name: config[key] for name, key in KEYS.items()}
    sizes["KEY_HEADS"] = config.get("num_key_value_heads") or sizes["HEADS"]
    sizes["WIDTH"] = config.get("head_dim") or sizes["D"] // sizes["HEADS"]
    sizes["POSITIONS"] = min(-(-length // CACHE_STEP) * CACHE_STEP, config["max_position_embeddings"])
    return {**sizes, "TIED": config.get("tie_word_embeddings", False), **rope_constants(config)}


if __name__ == "__main__":
    main(HERE / "llama.tg", "HuggingFaceTB/SmolLM2-135M-Instruct", constants)
