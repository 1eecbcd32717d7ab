"""The public datasets, and the code that describes and reads any dataset."""

# Importing these registers how the classes of torch and Hugging Face are described and read.
from torchfedshard.datasets import _hugging_face  # noqa: F401
from torchfedshard.datasets._reading import tensor_reader, torch_wrappers  # noqa: F401
