"""Edit this config and run `python experiment.py`. `labml-lm options` lists every key."""

import labml_lm


class Configs(labml_lm.LMConfigs):
    """Your own keys, options and hooks go here: see docs/extending.md."""


config = {
    "text": "python_docs",  # or "tiny_shakespeare", or your own file, folder or glob
    "tokenizer": "character",  # or "bpe", "byte", "whitespace", "basic_english"
    "max_seconds": 25,  # the model is sized to fit this time
}

if __name__ == "__main__":
    labml_lm.main(config, Configs)
