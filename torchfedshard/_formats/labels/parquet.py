"""One column of a Parquet file."""

from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.extras import import_extra
from torchfedshard._formats.labels.columns import ColumnKey, choose_column
from torchfedshard._formats.labels.limits import check_rows


def read_parquet(path: Path, column: ColumnKey) -> Array:
    arrow = import_extra("pyarrow", extra="parquet", purpose="Reading Parquet")
    parquet = import_extra("pyarrow.parquet", extra="parquet", purpose="Reading Parquet")
    with path.open("rb") as file:  # Given a name, Arrow might take it for a URL.
        try:
            table = parquet.ParquetFile(file)
            check_rows(table.metadata.num_rows, path)
            names = table.schema_arrow.names
            name = names[choose_column(column, names, path)]
            if names.count(name) > 1:
                raise ValueError(f"{path} has several columns named {name!r}; rename them")
            values = table.read(columns=[name], use_threads=False).column(name)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if values.null_count:
        row = int(values.is_null().to_numpy().argmax())
        raise ValueError(f"{path} has no {name!r} in row {row}; fix or remove that sample")
    if arrow.types.is_decimal(values.type):
        values = values.cast(arrow.int64() if values.type.scale == 0 else arrow.float64())
    return np.array(values.to_numpy())
