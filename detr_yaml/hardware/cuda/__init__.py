"""The fast path on CUDA: its trial, graph capture, and what keeps a card from being used."""
