"""Not an example. It lets `python examples/NAME.py` import from the directory above.

Python looks for `bamboo` beside the script first, so it finds this stub, which replaces itself
with the real package.
"""

import sys
from importlib import import_module
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[1]
sys.path = [entry for entry in sys.path if Path(entry).resolve() != EXAMPLES_DIRECTORY]
sys.path = [str(EXAMPLES_DIRECTORY.parent), *sys.path, str(EXAMPLES_DIRECTORY)]
del sys.modules["bamboo"]
import_module("bamboo")
