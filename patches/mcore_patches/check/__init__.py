"""`mcore-patches check`: tiny packed layers on this machine's stack, against fp32 references."""
