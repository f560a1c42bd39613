"""`klrepro export`: writes an arm as prepared data and a plain command of verl's."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Template

from klrepro.machine.arithmetic import arithmetic_of
from klrepro.models.prepare import prepare_model
from klrepro.models.tokenizer import TEMPLATE_DATE
from klrepro.spec.lookup import own_function
from klrepro.spec.own_files import code_of, copy_code, is_absolute_path, modules_for_verl, own_algorithm
from klrepro.spec.recipe import TINY_MODEL, Recipe
from klrepro.spec.reward_terms import parse_reward
from klrepro.tasks.graders.own import ending_arguments_in_source
from klrepro.tasks.prepare import study_splits
from klrepro.tasks.problems import Problem
from klrepro.tasks.thoughts import CLOSING_OF, MARK
from klrepro.util.errors import InputError
from klrepro.util.files import write_atomically, written_aside
from klrepro.util.paths import PACKAGE, Folders, user_path
from klrepro.util.terminal import say
from klrepro.verl.config.backends import backend_of
from klrepro.verl.config.checks import endings_asked_of_verl
from klrepro.verl.config.compose import explicit_settings
from klrepro.verl.config.keys import verl_folder
from klrepro.verl.config.run import Run
from klrepro.verl.config.speed import has_a_function_for_verl
from klrepro.verl.config.translate import ACTOR_MODEL, OWN_ADVANTAGE, OWN_LOSS, ROLLOUT, Settings
from klrepro.verl.config.values import external_libs
from klrepro.verl.local_ray import CPUS_PER_RANK

_SCRIPT = "run.sh"
_MODULES = "modules"
_ALGORITHM_MODULE = "klrepro_own_algorithm"
_REWARD = "reward.custom_reward_function"
# Our plug-ins, and what only our record and our resuming need.
_ONLY_FOR_KLREPRO = re.compile(
    rf"data\.custom_cls\.|{ROLLOUT}\.agent\.default_agent_loop|trainer\.v1\.sampler\.custom_sampler\.|{_REWARD}\."
    r"|trainer\.(resume_mode|remove_previous_ckpt_in_save)|.*\.checkpoint\."
)
_PLAIN_TEXT = re.compile(r"[A-Za-z./][\w./-]*")
_HYDRAS_CONSTANTS = ("null", "true", "false", "nan", "inf")


@dataclass(frozen=True)
class Exported:
    script: str
    losses: list[str]
    """What the arm has in klrepro, and the plain command does without."""


class _OwnFiles:
    """Copies a user's files into an export. Each of their folders gets its own, so that no two names meet."""

    def __init__(self, export: Path) -> None:
        self._export = export
        self._folders: dict[Path, str] = {}

    def add(self, path: Path) -> str:
        """Returns the copy's path from the export's folder. A folder, which may be large, is linked and not copied."""
        path = path.absolute()
        folder = self._folder_for(path.parent)
        if path.is_dir():
            _link(self._export / folder / path.name, path)
        elif path.is_file():
            copy_code(code_of(path) if path.suffix == ".py" else {path.name: path}, self._export / folder)
        return f"{folder}/{path.name}"

    def add_function(self, path: Path, name: str) -> str:
        """Returns FILE:FUNCTION for the copy."""
        return f"{self.add(path)}:{name}"

    def add_paths_in(self, value: Any) -> Any:
        """Returns a setting's value with the copies in place of the user's paths."""
        if isinstance(value, list):
            return [self.add_paths_in(item) for item in value]
        is_code = str(value).endswith(".py") and Path(value).is_file()
        if is_absolute_path(value) or is_code:
            return self.add(user_path(value.removeprefix("file://")))
        return value

    def _folder_for(self, users_folder: Path) -> str:
        if users_folder not in self._folders:
            number = len(self._folders) + 1
            self._folders[users_folder] = "own" if number == 1 else f"own-{number}"
        return self._folders[users_folder]


def export_arm(runs: Sequence[Run], out: Path, folders: Folders) -> Exported:
    """Exports the first of a plan's runs, which must all be of one arm."""
    is_an_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_an_empty_folder:
        raise InputError(f"{out} exists already. Name a new folder with --out.")
    verl_folder()  # refuses an install without verl
    run = _first_run(runs)
    losses = list(_losses(run.recipe))
    with written_aside(out) as folder:
        files = _OwnFiles(folder)
        if _needs_a_reward_file(run):
            _write_reward(run, folder, files)
        for split, problems in study_splits(run.recipe.data, folders.of_task(run.recipe.data.name)).items():
            _write_problems(folder / f"data/{split}.parquet", split, problems)
        _write_modules(run, folder / _MODULES, files)
        model = _provide_model(run.recipe, folder)
        script = _script(run, _settings(run, model, files), losses, has_modules=(folder / _MODULES).exists())
        write_atomically(folder / _SCRIPT, script)
        (folder / _SCRIPT).chmod(0o755)
    return Exported(str(out / _SCRIPT), losses)


def _first_run(runs: Sequence[Run]) -> Run:
    arms = list(dict.fromkeys(run.arm for run in runs))
    if len(arms) > 1:
        raise InputError(f"Name one arm with --arm: {', '.join(arms)}.")
    if runs[0].recipe.eval_only:
        raise InputError("The study trains nothing, so there is no command of verl's for it.")
    return runs[0]


def _provide_model(recipe: Recipe, folder: Path) -> str:
    """Puts a model that is not on the hub into the export, and returns the name that verl gets for it."""
    if recipe.model.name == TINY_MODEL:
        shutil.copytree(prepare_model(recipe.model, say, arithmetic_of(recipe)).folder, folder / "model")
        return "./model"
    if local_folder := recipe.model.local_folder():
        _link(folder / "model", local_folder)
        return "./model"
    return recipe.model.name


def _settings(run: Run, model: str, files: _OwnFiles) -> Settings:
    recipe = run.recipe
    users_keys = {key.lstrip("+") for key in recipe.verl}
    running = recipe.running.model_copy(update={"attention": "auto"})  # plain verl cannot register ours
    explicit = explicit_settings(recipe.model_copy(update={"running": running}), run.seed, model, Path("data"))
    settings = {}
    for key, value in explicit.items():
        if key.lstrip("+") in users_keys or not _ONLY_FOR_KLREPRO.match(key.lstrip("+")):
            settings[key] = value
    settings |= _in_place_of_our_trainer(run)
    for key, value in settings.items():
        if key.lstrip("+") in users_keys:
            settings[key] = files.add_paths_in(value)
    if _needs_a_reward_file(run):
        settings[f"{_REWARD}.path"] = "reward.py"
        settings[f"{_REWARD}.name"] = "compute_score"
    if own_algorithm(recipe):
        key = f"{ACTOR_MODEL}.external_lib"
        settings[key] = [*external_libs({key: run.verl.flat[key]}), _ALGORITHM_MODULE]
    if recipe.hardware.device == "cpu":  # verl counts its ranks in GPUs, which are only logical here
        settings["++ray_kwargs.ray_init.num_gpus"] = recipe.hardware.ranks
        settings["ray_kwargs.ray_init.num_cpus"] = CPUS_PER_RANK * recipe.hardware.ranks + 64
    if recipe.algorithm == "ppo":
        return settings
    return {key: value for key, value in settings.items() if not _is_the_critics(key)}


def _in_place_of_our_trainer(run: Run) -> Settings:
    """The settings that make plain verl do what klrepro otherwise does itself."""
    settings: Settings = {
        "data.val_files": ["data/test.parquet"],
        "trainer.experiment_name": run.arm,
        "algorithm.use_kl_in_reward": run.recipe.kl.placement == "reward",
        "reward.num_workers": max(1, run.verl.flat["reward.num_workers"]),
    }
    if "date_string" not in run.verl.template_arguments:  # or Llama 3.2's template takes today's date
        settings["++data.apply_chat_template_kwargs.date_string"] = TEMPLATE_DATE.strftime("%d %b %Y")
    if run.recipe.eval_every:
        settings["trainer.test_freq"] = run.recipe.eval_every
    return settings


def _is_the_critics(key: str) -> bool:
    return key.lstrip("+").startswith("critic.") and key != "critic.enable"


def _losses(recipe: Recipe) -> Iterator[str]:
    if recipe.kl.schedule == "phased" and recipe.kl.placement == "reward":
        yield "The KL phases: verl's controller adapts from the first step to the last."
    yield "The guard and its rollbacks, recovery from OOM, the record and the report."
    yield "The dev scores: verl validates on test. To choose settings, pass data.val_files=data/dev.parquet."
    yield "model.stop_tokens, so only the model's end token stops an answer; and each sample's own seed."
    if recipe.kl.placement != "reward":
        yield "The measure of KL to the reference, apart from any term in the loss."
    if re.fullmatch(r"[0-9a-f]{40}", recipe.model.revision) and recipe.model.name != TINY_MODEL:
        yield f"The model's pinned commit, {recipe.model.revision}: verl takes the newest."
    if recipe.data.grader == "math":
        yield "The comparison of values: the reward uses verl's own rule for MATH, which compares spellings."
    if recipe.running.attention == "varlen":
        yield "running.attention=varlen: verl uses its usual attention."
    if recipe.critic_ranks:
        yield "The critic's own ranks: it shares the actor's."
    if recipe.algorithm == "ppo" and recipe.lora.rank:
        yield "Our mending of a critic with LoRA, which verl 0.9.1 fails to build."
    plug_in = "klrepro.cpu.plugin" if recipe.hardware.device == "cpu" else backend_of(recipe).plug_in
    if plug_in:
        yield f"A way to run on this device or decoder. For that, add VERL_USE_EXTERNAL_MODULES={plug_in}."


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))


def _needs_a_reward_file(run: Run) -> bool:
    """Only a function that verl imports from a package needs none."""
    return not has_a_function_for_verl(run.recipe) or _users_file_for_verl(run) is not None


def _users_file_for_verl(run: Run) -> Path | None:
    """The file of a reward that the user gave to verl's own workers."""
    path = run.verl.reward_source.path
    if not has_a_function_for_verl(run.recipe) or path is None or path.startswith("pkg://"):
        return None
    return Path(path.removeprefix("file://"))


def _write_modules(run: Run, folder: Path, files: _OwnFiles) -> None:
    """Writes what verl imports by name: the user's plug-ins, and the module that registers their algorithm."""
    for name, source in modules_for_verl(run.recipe).items():
        if source.is_dir():
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        else:
            write_atomically(folder / name, source.read_bytes())
    functions = own_algorithm(run.recipe)
    if not functions:
        return
    values = {
        "advantage": None,
        "loss": None,
        **{kind: files.add_function(*function) for kind, function in functions.items()},
        "parameters": run.recipe.parameters,
        "advantages_name": OWN_ADVANTAGE,
        "losses_name": OWN_LOSS,
    }
    write_atomically(folder / f"{_ALGORITHM_MODULE}.py", _render("algorithm.py.j2", values, run.arm))
    write_atomically(folder / "klrepro_own_calls.py", (PACKAGE / "verl/runtime/own_calls.py").read_bytes())


def _render(name: str, values: dict[str, Any], arm: str) -> str:
    """Fills in a template of Python code, with each value as a literal."""
    literals = {key: repr(value) for key, value in values.items()}
    template = Template(Path(__file__).with_name(name).read_text("utf-8"), keep_trailing_newline=True)
    return template.render(literals, arm=arm)


def _write_reward(run: Run, folder: Path, files: _OwnFiles) -> None:
    recipe = run.recipe
    file_for_verl = _users_file_for_verl(run)
    if file_for_verl is None:
        _check_verl_can_pay(recipe)
    _check_needs_no_ending(run)
    terms = []
    for term in parse_reward(recipe.reward):
        terms.append((term.weight, files.add_function(term.file, term.name) if term.file else term.name))
    own_grader = own_function(recipe.data.grader)
    values = {
        "terms": terms,
        "grader": files.add_function(*own_grader) if own_grader else recipe.data.grader,
        "format_score": recipe.format_score,
        "for_verl": files.add_function(file_for_verl, run.verl.reward_source.name) if file_for_verl else None,
        "mark": MARK.pattern,
        "openings": tuple(CLOSING_OF),
    }
    write_atomically(folder / "reward.py", _render("reward.py.j2", values, run.arm))


def _check_verl_can_pay(recipe: Recipe) -> None:
    """Refuses a reward or a grader that is neither the user's function nor has a counterpart in verl."""
    lacking = []
    for term in parse_reward(recipe.reward):
        if not term.file and term.name not in ("strict", "format"):
            lacking.append(f"reward {term.name}")
    if not own_function(recipe.data.grader) and recipe.data.grader not in ("number", "math"):
        lacking.append(f"grader {recipe.data.grader}")
    if lacking:
        raise InputError(
            f"The {lacking[0]} is klrepro's own code, which verl lacks. Export with FILE.py:FUNCTION in its place."
        )


def _check_needs_no_ending(run: Run) -> None:
    names = endings_asked_of_verl(run.verl)
    for term in parse_reward(run.recipe.reward):
        if term.own_function:
            names += ending_arguments_in_source(term.own_function)
    if names:
        raise InputError(f"The reward takes '{names[0]}', which plain verl does not give. Export without it.")


def _write_problems(path: Path, split: str, problems: list[Problem]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [
        {
            "data_source": problem.source,
            "prompt": problem.messages,
            "reward_model": {"style": "rule", "ground_truth": problem.gold},
            "extra_info": {
                "id": problem.id,
                "split": split,
                "index": index,
                "fields": json.dumps(problem.info | {"prompt": problem.prompt}, default=str),
            },
        }
        for index, problem in enumerate(problems)
    ]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def _script(run: Run, settings: Settings, losses: list[str], has_modules: bool) -> str:
    command = ["python3 -m verl.trainer.main_ppo"]
    if run.recipe.engine == "megatron":
        command.append("model_engine=megatron")
    command += [shlex.quote(f"{key}={_for_hydra(value)}") for key, value in settings.items()]
    command.append('"$@"')
    lines = [
        "#!/usr/bin/env bash",
        f"# The arm {run.arm} with seed {run.seed}, for verl 0.9.1. Further arguments go to verl.",
        "# It does without:",
        *(f"# - {loss}" for loss in losses),
        "set -euo pipefail",
        'cd "$(dirname "$0")"',
    ]
    if has_modules:
        lines.append(f'export PYTHONPATH="$PWD/{_MODULES}${{PYTHONPATH:+:$PYTHONPATH}}"')
    lines += ["", " \\\n    ".join(command)]
    return "\n".join(lines) + "\n"


def _for_hydra(value: object) -> str:
    """Writes a value in Hydra's grammar. A text is quoted unless Hydra reads it as text anyway."""
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value) and value.lower() not in _HYDRAS_CONSTANTS:
        return value
    return json.dumps(value, ensure_ascii=False)
