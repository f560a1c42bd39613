"""Takes a user's advantage and loss to the processes that call them.

They run from a copy in the launch's folder. Every node of a cluster sees that, and no later edit reaches it.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from klrepro.spec.lookup import OwnFunction
from klrepro.spec.own_files import code_of, copy_code, own_algorithm
from klrepro.spec.recipe import Recipe
from klrepro.util.files import write_atomically

_FOLDER = "algorithm"
_NOTE = "algorithm.json"


class OwnAlgorithm(BaseModel):
    """The copy of a recipe's own functions."""

    functions: dict[str, OwnFunction]
    """Under 'advantage' and 'loss', as far as those are the user's."""
    parameters: dict[str, Any]
    has_critic: bool

    @classmethod
    def copy_into(cls, folder: Path, recipe: Recipe, has_critic: bool) -> "OwnAlgorithm":
        functions = {}
        for kind, function in own_algorithm(recipe).items():
            place = folder / _FOLDER / kind
            copy_code(code_of(function.file), place)
            functions[kind] = OwnFunction(place / function.file.name, function.name)
        algorithm = cls(functions=functions, parameters=recipe.parameters, has_critic=has_critic)
        write_atomically(folder / _NOTE, algorithm.model_dump_json())
        return algorithm

    @classmethod
    def read(cls, folder: Path) -> "OwnAlgorithm":
        return cls.model_validate_json((folder / _NOTE).read_bytes())
