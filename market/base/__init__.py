"""The records, blobs, errors and amounts that all other code is written with.

Importing py_ecc, which eth_account does, raises the recursion limit to 100,000. Deeply nested
input then overflows the C stack and kills the process, where it should raise `RecursionError`.
Every process loads this package, so it imports py_ecc and puts the limit back.
"""

import sys
from importlib import import_module

_PYTHON_LIMIT, _PY_ECC_LIMIT = 1000, 100_000

_limit = sys.getrecursionlimit()
import_module("py_ecc")
sys.setrecursionlimit(_PYTHON_LIMIT if _limit == _PY_ECC_LIMIT else _limit)
