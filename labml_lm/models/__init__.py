"""The built-in models, the Hugging Face adapter, and the next-token interface that they share."""
