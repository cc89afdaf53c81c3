"""All that `DataLoader` uses of PyTorch's private interface.

Beside these names, it overrides two methods: `DataLoader._get_iterator` and the iterator's
`_shutdown_workers`. If a version of PyTorch lacks any of them, `IS_KNOWN` is false, and batches
come from their workers by PyTorch's own way.
"""

from typing import Any

import torch.utils.data

_data: Any = torch.utils.data
_collate = getattr(getattr(_data, "_utils", None), "collate", None)

collate: Any = getattr(_collate, "collate", None)
collate_fn_map: Any = getattr(_collate, "default_collate_fn_map", None)
collate_tensor_fn: Any = getattr(_collate, "collate_tensor_fn", None)
WorkersIterator: Any = getattr(_data.dataloader, "_MultiProcessingDataLoaderIter", object)

IS_KNOWN = (
    None not in (collate, collate_fn_map, collate_tensor_fn)
    and hasattr(_data.DataLoader, "_get_iterator")
    and hasattr(WorkersIterator, "_shutdown_workers")
)
