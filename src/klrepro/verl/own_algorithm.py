"""Takes a user's advantage and loss to the processes that call them.

They run from a copy in the launch's folder. Every node of a cluster sees that, and no later edit reaches it.
"""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from klrepro.spec.lookup import OwnFunction
from klrepro.spec.own_files import code_of, copy_code, own_algorithm
from klrepro.spec.recipe import Recipe
from klrepro.util.errors import InputError
from klrepro.util.files import write_atomically

if TYPE_CHECKING:  # it imports torch
    from klrepro.verl.runtime.own_calls import CheckedFunction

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

    def load(self, kind: str) -> tuple["CheckedFunction", list[str]]:
        """Runs the file. Returns the function, and those of the parameters that it names."""
        from klrepro.verl.runtime.own_calls import ADVANTAGE_ARGUMENTS, LOSS_ARGUMENTS, CheckedFunction

        function = self.functions[kind]
        title = f"The {kind} {function.file.name}:{function.name}"
        if taken := self.parameters.keys() & {*ADVANTAGE_ARGUMENTS, *LOSS_ARGUMENTS}:
            raise InputError(f"The parameter '{min(taken)}' has the name of one of the batch's tensors. Rename it.")
        offered = [*(ADVANTAGE_ARGUMENTS if kind == "advantage" else LOSS_ARGUMENTS), *self.parameters]
        try:
            loaded = function.load(kind, offered)
            if kind == "advantage" and not self.has_critic:
                values = inspect.signature(loaded.function).parameters.get("values")
                if values and values.default is values.empty:
                    raise InputError(f"{title} takes 'values', which only a critic gives. Set algorithm=ppo.")
                loaded = replace(loaded, argument_names=[name for name in loaded.argument_names if name != "values"])
        except InputError as error:  # the user does not know the copy's folder
            raise InputError(str(error).replace(f"{function.file.parent}/", "")) from error
        checked = CheckedFunction(title, lambda tensors: loaded({**tensors, **self.parameters}))
        return checked, [name for name in self.parameters if name in loaded.argument_names]
