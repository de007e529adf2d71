"""python examples/gpt2/generate.py "Hello, I am" --max-new-tokens 20"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from generation import Config, main  # noqa: E402

KEYS = {"LAYERS": "n_layer", "D": "n_embd", "HEADS": "n_head", "VOCABULARY": "vocab_size", "POSITIONS": "n_positions"}


def constants(config: Config, _length: int) -> Config:
    if config.get("model_type") != "gpt2":
        sys.exit(f"error: the model is of the type {config.get('model_type')}, not gpt2")
    return {name: config[key] for name, key in KEYS.items()}


if __name__ == "__main__":
    main(HERE / "generate.tg", "openai-community/gpt2", constants)
