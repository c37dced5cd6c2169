"""Perplexity, word statistics and BLEU."""
