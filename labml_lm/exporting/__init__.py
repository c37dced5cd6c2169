"""Writing a run's model for other programs: a folder for transformers, or a GGUF file for llama.cpp."""
