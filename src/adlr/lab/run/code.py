"""Names the code that makes a run, so that the results of two versions never meet in one cell."""

import ast
import hashlib
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from modulefinder import ModuleFinder
from pathlib import Path

LAB = Path(__file__).parent.parent


def code_of(module: str, on_adlr: bool | None = None) -> str:
    """Covers a module, the source that it imports, its libraries' versions and the trainer.

    It covers adlr's optimizers if `on_adlr`, and by default if the module imports them.
    """
    top, file = module.partition(".")[0], Path(sys.modules[module].__file__ or __file__)
    files, imported = {file, *LAB.glob("run/*.py"), *LAB.glob("tasks/*.py")}, {"torch", top}
    if top != "adlr" and not {"site-packages", "dist-packages"} & {*file.parts}:
        root = file.parents[module.count(".") + (file.stem == "__init__")]
        (finder := ModuleFinder([str(root)], excludes=["adlr"])).import_hook(module)
        files |= {Path(path) for m in finder.modules.values() if (path := vars(m)["__file__"])}
        imported |= {missing.partition(".")[0] for missing in finder.badmodules}
    if on_adlr or (on_adlr is None and top != "adlr" and "adlr" in imported):
        files |= {path for path in LAB.parent.rglob("*.py") if LAB not in path.parents}
    parts = [*map(_version, imported - {"adlr"}), *(_digest(path.read_bytes()) for path in files)]
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:8]


@cache
def _version(package: str) -> str:
    """Less its build, which differs between the machines of a cluster."""
    return " ".join(version(name).partition("+")[0] for name in _distributions().get(package, []))


_distributions = cache(packages_distributions)


@cache
def _digest(source: bytes) -> str:
    """Comments and layout do not count."""
    with suppress(SyntaxError, ValueError):  # a compiled module
        source = ast.dump(ast.parse(source)).encode()
    return hashlib.sha256(source).hexdigest()
