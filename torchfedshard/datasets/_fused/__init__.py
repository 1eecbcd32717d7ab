"""The fused path: one native call gives the very batch that torchvision's transforms would."""
