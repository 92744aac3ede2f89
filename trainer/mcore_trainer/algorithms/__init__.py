"""PPO's arithmetic, as pure functions on flat tensors with one value per response token."""
