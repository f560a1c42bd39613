"""Keeps every released name importable under its old path. Run records name three of these paths, too."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names today.
MOVED = {
    "admission": "workflow.preflight",
    "allocation": "workflow.allocation",
    "analysis.findings": "protocol.tolerance",
    "analysis.health": "record.history protocol.health",
    "analysis.intervals": "protocol.intervals",
    "analysis.power": "protocol.power",
    "analysis.protocol": "protocol.rules",
    "analysis.results": "record.scores",
    "analysis.scope": "analysis.verdicts",
    "analysis.training": "record.history",
    "cpu.rollout": "decoder.rollout",
    "cpu.router": "decoder.router",
    "cpu.server": "decoder.server",
    "data": "tasks",
    "data.generated": "tasks.generated",
    "data.golds": "record.golds",
    "data.gsm8k": "tasks.gsm8k",
    "data.mini_model": "models.mini",
    "data.models": "models.prepare models.tokenizer",
    "data.prepare": "tasks.prepare",
    "data.problems": "tasks.problems",
    "decoding": "generation.decoding",
    "errors": "util.errors",
    "evaluate.engines": "generation.engines",
    "files": "util.files util.text util.yaml_text util.digests util.locks",
    "hardware": "machine.hardware",
    "jobs": "workflow.released workflow.jobs",
    "kv_cache": "generation.kv_cache",
    "leases": "machine.leases",
    "machine.prerequisites": "plan.software",
    "paths": "util.paths",
    "plan.verl_config.translate": "generation.backends",
    "prerequisites": "machine.prerequisites plan.software plan.choice",
    "recipe.checks": "plan.checks",
    "recipe.choice": "plan.choice",
    "recipe.compose": "plan.verl_config.compose",
    "recipe.describe": "plan.describe",
    "recipe.estimate": "plan.estimate",
    "recipe.footprint": "plan.footprint",
    "recipe.model_shape": "models.shape",
    "recipe.plan": "plan.runs",
    "recipe.schema": "recipe.study_schema",
    "recipe.timing": "plan.timing",
    "recipe.translate": "plan.verl_config.translate generation.backends",
    "recipe.verl_keys": "plan.verl_config.keys",
    "record.roster": "record.planned_runs",
    "report.accuracy_charts": "report.released",
    "report.context_sections": "report.released",
    "report.further": "report.released report.results",
    "report.opening": "report.released report.claims report.cautions",
    "report.others": "report.released",
    "report.parts": "util.numbers",
    "report.result_sections": "report.released",
    "report.signal": "report.released analysis.kl_pull",
    "report.stability": "report.released",
    "report.start": "report.released report.results report.tables.scores",
    "report.sweeps": "report.released report.tables.training",
    "report.training_charts": "report.released",
    "request": "workflow.request",
    "review": "workflow.review",
    "room": "train.supervisor.preflight util.paths",
    "scheduling": "workflow.scheduling",
    "scoring": "tasks",
    "scoring.files": "analysis.answer_files",
    "scoring.lenient": "tasks.lenient",
    "scoring.samples": "analysis.samples",
    "scoring.strict": "tasks.strict",
    "scoring.tables": "util.tables",
    "terminal": "util.terminal",
    "train.agent_loop": "train.runtime.agent_loop",
    "train.attempts": "train.supervisor.attempts",
    "train.cluster_ray": "train.supervisor.cluster_ray",
    "train.dataset": "train.runtime.dataset",
    "train.driver": "train.runtime.driver",
    "train.evaluation": "train.runtime.evaluation",
    "train.export": "train.runtime.export",
    "train.failures": "train.supervisor.failures",
    "train.forking": "train.supervisor.forking",
    "train.gpu_usage": "machine.gpu_usage",
    "train.guard": "train.runtime.guard",
    "train.journal": "train.runtime.journal",
    "train.ladder": "train.supervisor.oom",
    "train.launch": "train.supervisor.launch",
    "train.launcher": "train.supervisor.launcher",
    "train.local_ray": "train.supervisor.local_ray",
    "train.opening": "train.supervisor.records",
    "train.preflight": "train.supervisor.preflight",
    "train.processes": "machine.processes",
    "train.progress": "train.supervisor.progress",
    "train.recovery": "train.supervisor.recovery",
    "train.rehearsal": "train.supervisor.smoke_test",
    "train.replay": "train.runtime.replay",
    "train.reward": "tasks.rewards",
    "train.runner": "train.runtime.runner",
    "train.scratch": "record.scratch",
    "train.supervisor": "train.supervisor.run workflow.released",
    "train.supervisor.forking": "generation.backends",
    "train.trainer": "train.runtime.trainer",
    "train.verl_private": "train.runtime.verl_private",
    "train.workers": "train.runtime.workers",
    "verify.first_report": "verify.released",
    "verify.reports": "verify.released",
    "verify.versions": "verify.released verify.earlier",
    "workflow": "workflow.study",
}
RENAMED = {
    "CPU_ROLLOUT": "DECODER_ROLLOUT",
    "CpuReplica": "DecoderReplica",
    "LADDERS": "OOM_REMEDIES",
    "next_rung": "next_remedy",
    "Rehearsal": "SmokeTest",
    "ROSTER": "STUDY_FILE",
    "Roster": "PlannedRuns",
    "read_roster": "read_planned_runs",
    "write_roster": "write_planned_runs",
}


def homes_of(module: str) -> list[str]:
    return [f"klrepro.{home}" for home in MOVED.get(module.partition("klrepro.")[2], "").split()]


def _find_name(module: str, name: str) -> Any:
    """The `__getattr__` of an old module. It imports a new one only when a name is asked for."""
    homes = (vars(importlib.import_module(home)) for home in homes_of(module))
    if name == "__all__":
        moved = {each for names in homes for each in names}
        new = {each for each in moved.union(vars(sys.modules[module])) if not each.startswith("_")}
        return [*new, *(old for old in RENAMED if RENAMED[old] in moved)]
    for names in () if name.startswith("_") else homes:
        if RENAMED.get(name, name) in names:
            return names[RENAMED.get(name, name)]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not homes_of(name):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin):  # a leftover __pycache__ would pass for a package
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """A module that has lost only some of its names is loaded as usual."""
        if module.__spec__ and (own_loader := module.__spec__.loader_state):
            module.__spec__.loader = module.__loader__ = own_loader
            own_loader.exec_module(module)
        vars(module)["__getattr__"] = partial(_find_name, module.__name__)
