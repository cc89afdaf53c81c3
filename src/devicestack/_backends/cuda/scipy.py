"""CuPy's counterpart of SciPy. This file is loaded when a program first uses it on a GPU."""

from typing import Any

import cupyx.scipy  # type: ignore[import-untyped, import-not-found, unused-ignore]

module: Any = cupyx.scipy
