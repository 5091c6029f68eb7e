"""The torch modules, the training loop, the closed-form solver and channel selection."""
