"""Turns Megatron-Energon's sample types into the members that tasks read."""
