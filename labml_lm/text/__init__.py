"""Corpora, tokenizers, the token cache and loaders."""
