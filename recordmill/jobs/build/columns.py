"""The columns and tables of pandas and Arrow, as NumPy arrays.

Their own conversions turn a column of whole numbers into floats if it has a gap, or a neighbour of
another type. So gaps are looked for first, and a table is taken column by column.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _is_pandas(value: Any, *class_names: str) -> bool:
    # Whoever made one of its objects has imported it.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value, tuple(getattr(pandas, name) for name in class_names)
    )


def _is_arrow(value: Any) -> bool:
    """Polars and others offer their data through the same protocol."""
    if hasattr(value, "__array_interface__"):
        # Pillow's images offer both, and lose their shape through Arrow's.
        return False
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


def columns_of(value: Any) -> list[Any] | None:
    """Returns None for what is not a table."""
    if _is_pandas(value, "DataFrame"):
        return [column for _, column in value.items()]
    if _is_pandas(value, "MultiIndex"):
        return [value.get_level_values(level) for level in range(value.nlevels)]
    if _is_arrow(value) and hasattr(value, "columns"):
        import pyarrow

        return list(pyarrow.table(value).columns)
    return None


def _decoded(column: Any) -> Any:
    """A dictionary or a run may hide a null among its values."""
    import pyarrow.compute

    if pyarrow.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if pyarrow.types.is_run_end_encoded(column.type):
        return pyarrow.compute.run_end_decode(column)
    return column


def _has_nulls(column: Any) -> bool:
    column = _decoded(getattr(column, "storage", column))
    is_list = hasattr(column.type, "value_field") and hasattr(column, "flatten")
    return bool(column.null_count) or (is_list and _has_nulls(column.flatten()))


def _from_arrow(value: Any) -> NDArray[Any] | None:
    import pyarrow

    if hasattr(value, "__arrow_c_stream__"):
        column = pyarrow.chunked_array(value).combine_chunks()
    else:
        column = pyarrow.array(value)
    if _has_nulls(column):
        return None
    if isinstance(column.type, pyarrow.FixedShapeTensorType):
        return np.asarray(column.to_numpy_ndarray())
    return np.asarray(_decoded(column))


def whole_array(value: Any) -> NDArray[Any] | None:
    """Returns anything like an array as one, or None if some value is null or masked.

    NaN in an ordinary array of floats is a value.
    """
    if _is_pandas(value, "Series", "Index"):
        value = value.to_numpy() if isinstance(value.dtype, np.dtype) else value.array
    if _is_pandas(getattr(value, "dtype", None), "ArrowDtype"):
        value = value.__arrow_array__()
    if _is_arrow(value):
        return _from_arrow(value)
    if hasattr(value, "isna") and np.any(value.isna()):
        return None
    # A lazy array, such as Dask's, shows its mask only when it has been computed.
    array = np.asanyarray(value)
    if array.dtype.names is None and np.ma.is_masked(array):
        return None
    return np.asarray(array)
