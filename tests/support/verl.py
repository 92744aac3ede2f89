"""verl's own PPO functions, compiled from its installed files. Importing verl needs far more."""

import ast
import collections
import importlib.util
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch


def _definitions(path, **names):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [x for x in tree.body if isinstance(x, (ast.FunctionDef, ast.ClassDef))]
    tree.body = [x for x in tree.body if x.name != "AdvantageEstimator"]
    for node in tree.body:
        node.decorator_list = []
    source = f"from __future__ import annotations\n{ast.unparse(tree)}"
    exec(compile(source, str(path), "exec"), names)
    return SimpleNamespace(**names)


def root():
    spec = importlib.util.find_spec("verl")
    assert spec, "These tests need verl, which `make test` installs without its dependencies."
    folder = Path(spec.origin).parent
    assert (folder / "version/version").read_text().strip() == "0.9.1"
    return folder


def functions(path, **names):
    """The functions, classes and constants of one file. `names` stand for its imports."""
    for node in ast.parse((root() / path).read_text(encoding="utf-8")).body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            with suppress(ValueError):
                names[ast.unparse(target)] = ast.literal_eval(node.value)
    return _definitions(root() / path, **names)


def core_algos():
    return _definitions(
        root() / "trainer/ppo/core_algos.py",
        torch=torch,
        np=numpy,
        defaultdict=collections.defaultdict,
        verl_F=_definitions(root() / "utils/torch_functional.py", torch=torch),
        AlgoConfig=type("AlgoConfig", (), {}),
    )
