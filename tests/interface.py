"""What programs can rely on. `python tests/interface.py describe` prints it for the klrepro that is on the path.

`python tests/interface.py check FILE` prints each name or call of that description that no longer works.
Both import every module, and some of those change verl, so they run in a process of their own.
"""

import ast
import importlib
import inspect
import json
import sys
from functools import reduce
from pathlib import Path

import typer

import klrepro
from klrepro.cli import app


def public_names(body, prefix=""):
    for node in body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for name in (getattr(target, "name", getattr(target, "id", "_")) for target in targets):
            if not name.startswith("_") and not (prefix and isinstance(node, ast.AnnAssign)):  # fields are arguments
                yield prefix + name
                if isinstance(node, ast.ClassDef):
                    yield from public_names(node.body, f"{prefix}{name}.")


def resolve(module, name):
    return reduce(getattr, name.split("."), importlib.import_module(module))


def arguments(thing):
    """Their names in order: '*' before one that is given by keyword only, and '=' after one that may be left out."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return []
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # a built-in's
        return []
    named = (each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    return ["*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty) for p in named]


def still_takes(old, new):
    def bare(names, keep=lambda name: True):
        return [name.strip("*=") for name in names if keep(name)]

    positional = [bare(names, lambda name: name[0] != "*") for names in (old, new)]
    required = [set(bare(names, lambda name: name[-1] != "=")) for names in (old, new)]
    in_place = positional[1][: len(positional[0])] == positional[0]
    return in_place and set(bare(old)) <= set(bare(new)) and required[1] <= required[0]


def commands():
    group = typer.main.get_command(app)
    return {
        name: [flag for each in command.params for flag in each.opts + each.secondary_opts]
        for name, command in group.commands.items()
    }


def describe():
    names, package = {}, Path(klrepro.__file__).parent
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if found := list(public_names(ast.parse(path.read_text()).body)):
            names[module] = {name: " ".join(arguments(resolve(module, name))) for name in found}
    return {"commands": commands(), "names": names}


def breaks(released):
    now = commands()
    for command, flags in released["commands"].items():
        yield from (f"klrepro {command} {flag}" for flag in flags if flag not in now.get(command, []))
    for module, names in released["names"].items():
        for name, old in names.items():
            try:
                if not still_takes(old.split(), new := arguments(resolve(module, name))):
                    yield f"{module}.{name}({old}) now takes ({' '.join(new)})"
            except (ImportError, AttributeError) as error:
                yield f"{module}.{name}: {error}"


if __name__ == "__main__":
    found = describe() if sys.argv[1] == "describe" else list(breaks(json.loads(Path(sys.argv[2]).read_text())))
    print(json.dumps(found))
