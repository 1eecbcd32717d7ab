"""The public datasets, and the code that describes and reads any dataset."""

# Importing these registers how torch's own dataset classes are described and read.
from torchfedshard.datasets._reading import tensor_reader, torch_wrappers  # noqa: F401
