"""The fused path: one native call gives exactly the batch that torchvision's transforms would."""
