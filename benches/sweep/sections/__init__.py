"""The parts of the table, in its order. Each has a `run(bench)`, and its docstring is its title."""

from . import batches, bindings, fragments, lookups, models, processes, restart, sizes, stores

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (sizes, batches, lookups, fragments, processes, bindings, models, stores, restart)
}
