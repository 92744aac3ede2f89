"""transformers checkpoints as mcore models, and back."""
