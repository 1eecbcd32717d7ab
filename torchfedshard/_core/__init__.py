"""Labels, seeds, random orders and grouping, over the native kernels."""

import importlib.util

if importlib.util.find_spec("torchfedshard._native") is None:
    raise ImportError(
        "torchfedshard's C++ extension is not built in this folder. Run `pip install -e .` in the "
        "checkout, or run `pip install .` and start Python from another folder."
    )
