"""Generation on the actor's own weights. The rest of the trainer knows only `interface`."""
