"""What end-to-end tests are written with. conftest.py makes fixtures of it; start at lab.py."""

from .build import BUILD, SOURCE, data_file
from .capture import tshark
from .process import run
from .wait import stays_true, wait_until

__all__ = ["BUILD", "SOURCE", "data_file", "run", "stays_true", "tshark", "wait_until"]
