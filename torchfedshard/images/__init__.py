"""Runs torchvision's image transforms as chains of native steps, with the same results."""
