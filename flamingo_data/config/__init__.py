"""What a loader can be asked for, as models that need no torch, and the one assembly that builds it from them."""
