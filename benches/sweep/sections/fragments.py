"""Fragments a block, of 1 MiB in all"""

from .. import tiers
from ..contest import Bench, counted
from ..interfaces import PythonListsClient
from ..work import MIB

FRAGMENTS = 1, 16, 64, 256


def run(bench: Bench) -> None:
    openers = dict(bench.openers)
    if "Python" in openers:
        openers["Python, lists"] = PythonListsClient
    for fragments in FRAGMENTS:
        case, work = counted(fragments, "fragment"), bench.work(MIB, fragments=fragments)
        tiers.dram(bench, case, work, openers)
        tiers.disk(bench, case, work, bench.openers)
