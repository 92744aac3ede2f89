"""Every attribute of mcore's modules and classes, and of the parts of torch that patches touch.

As a script it writes to a file. It imports nothing of ours before it has to.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch.utils import cpp_extension


def mcore_modules():
    return [name for name in sys.modules if name.startswith("megatron.core")]


def snapshot(names):
    modules = {name: sys.modules[name] for name in names}
    classes = {
        f"{name}.{key}": value
        for name, module in modules.items()
        for key, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == name
    }
    others = torch, torch.cuda, torch.cuda.random, torch.Tensor, cpp_extension
    holders = modules | classes | {x.__name__: x for x in others}
    return {
        f"{name}.{key}": value
        for name, holder in holders.items()
        for key, value in vars(holder).items()
        if key != "__warningregistry__" and not is_module(holder, key, value)
    }


def is_module(holder, key, value):
    """A package gains these as its modules are imported."""
    return sys.modules.get(f"{holder.__name__}.{key}", holder) is value


def describe(value):
    """What can be compared between processes. A wrapper copies names, but has its own code."""
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    flag = value if isinstance(value, bool) else None
    return f"{type(value).__name__} {flag} {getattr(code, 'co_filename', None)}"


def patch():
    import mcore_patches

    mcore_patches.cpu_mode()
    mcore_patches.status(load=True)
    return mcore_patches


def patch_first():
    patch().undo()
    names = mcore_modules()
    return {"modules": names, "undone": {k: describe(v) for k, v in snapshot(names).items()}}


def stock_first(names):
    sys.modules.update(dict.fromkeys(["transformer_engine", "apex"]))  # As in CPU mode.
    for name in names:
        import_module(name)
    stock, absent = snapshot(names), object()

    def changed():
        now = snapshot(names)
        return sorted(x for x in stock | now if stock.get(x, absent) is not now.get(x, absent))

    patches = patch()
    touched = changed()
    patches.undo()
    described = {name: describe(value) for name, value in stock.items()}
    return {"touched": touched, "left": changed(), "stock": described}


if __name__ == "__main__":
    cpp_extension.CUDA_HOME = None  # Or stock 0.15 cannot be imported without a GPU.
    output, *modules = sys.argv[1:]
    Path(output).write_text(json.dumps(stock_first(modules) if modules else patch_first()))
