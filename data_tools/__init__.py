"""Each script is run by its path, and so finds prepare.py beside it. Tests and benchmarks import them from here."""

import sys

sys.path += __path__
