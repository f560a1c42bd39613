"""Keeps keys and passwords out of records. A recipe names the environment variable, and holds no value."""

import ast
import re
from collections.abc import Mapping

from klrepro.util.errors import InputError

FROM_THE_ENVIRONMENT = "${oc.env:"

_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(,[^{}]*)?\}")
_CERTAIN_NAME = re.compile(
    r"(?i:(?:api|access|private|secret)[_-]?key|secret|passw(?:or)?d|credentials?|authorization"
    r"|(?:access|api|auth|bearer|hf|hub)[_-]?token)$|[A-Z]_(?:KEY|TOKEN)$"
)
# These also name columns and a tokenizer's tokens, so the value must look random too.
_POSSIBLE_NAME = re.compile(r"(?i)(?:^|[_.-])(?:key|token|auth)s?$")
_RANDOM = re.compile(r"(?![a-z_]+\d{0,2}$)(?=\D*\d)[\w.+/=-]{8,}|[A-Za-z]{20,}")
_CERTAIN_VALUE = re.compile(
    r"(?<![\w/.-])(?:sk-[\w-]{4}|hf_(?=[a-z]*[A-Z\d])\w{4}|gh[pos]_\w{8}|AKIA[A-Z\d]{12}|AIza[\w-]{20}|Bearer \w)"
    r"|://[^/\s:@]*:[^/\s@]+@|[?&](?i:(?:api_?|access_)?(?:key|token))=[^&\s]"
)


def is_secret(key: str, value: object) -> bool:
    """Tells whether the setting holds a secret itself, and not only the name of a variable."""
    if isinstance(value, Mapping):
        return any(is_secret(str(name), item) for name, item in value.items())
    if isinstance(value, list):
        return any(is_secret(key, item) for item in value)
    if not isinstance(value, str):
        return False
    if FROM_THE_ENVIRONMENT in value:
        return bool(_CERTAIN_VALUE.search(_REFERENCE.sub(_default_of, value)))
    if _CERTAIN_NAME.search(key):
        return value not in ("", "EMPTY")  # which local servers take
    if _CERTAIN_VALUE.search(value):
        return True
    return bool(_POSSIBLE_NAME.search(key) and _RANDOM.fullmatch(value))


def code_holds_a_secret(source: bytes) -> bool:
    """Tells whether Python code spells a secret out, judging each text as a setting under the name that it is given."""
    if _CERTAIN_VALUE.search(re.sub(r"\{[^{}\n]*\}", " ", source.decode(errors="replace"))):  # {} holds no value yet
        return True
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    named: list[tuple[str, ast.expr | None]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            named += [(ast.unparse(target).rstrip("']"), node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign):
            named.append((ast.unparse(node.target), node.value))
        elif isinstance(node, ast.keyword):
            named.append((node.arg or "", node.value))
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            named += [(str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
        elif isinstance(node, ast.arguments):
            from_the_end = zip(reversed(node.args), reversed(node.defaults), strict=False)
            pairs_of_defaults = [*from_the_end, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
            named += [(argument.arg, default) for argument, default in pairs_of_defaults]
    if any(isinstance(value, ast.Constant) and is_secret(name, value.value) for name, value in named):
        return True
    return any(isinstance(node, ast.Constant) and is_secret("", node.value) for node in ast.walk(tree))


def variable_for(key: str) -> str:
    return re.sub(r"\W", "_", key.rpartition(".")[2]).upper()


def reference_to(variable: str) -> str:
    return f"{FROM_THE_ENVIRONMENT}{variable}}}"


def check_holds_no_secret(settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if is_secret(key, value):
            variable = variable_for(key)
            raise InputError(
                f"verl.{key} seems to hold a secret, which the record would keep. Export it as {variable}, and give "
                f"the setting the value '{reference_to(variable)}'."
            )


def waits_for_the_run(key: str, value: object) -> bool:
    """Tells whether only the run looks up the setting's variables. The plan needs a number, or a choice of verl's."""
    text = str(value)
    is_free_text = key.startswith("+") or key.endswith("url")
    return is_free_text and FROM_THE_ENVIRONMENT in text and "${oc.decode:" not in text


def variables_named_by(settings: Mapping[str, object]) -> dict[str, bool]:
    """Returns the environment variables that a run will look up, and whether each has a default."""
    variables = {}
    for key, value in settings.items():
        if waits_for_the_run(key, value):
            for name, default in _REFERENCE.findall(str(value)):
                variables[name] = bool(default)
    return variables


def _default_of(reference: re.Match[str]) -> str:
    return (reference[2] or "").lstrip(", ")
