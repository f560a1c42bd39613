"""How a run differs from the packaged study that it is a smaller copy of."""

from klrepro.machine.arithmetic import arithmetic_of
from klrepro.plan.runs import Plan, Run
from klrepro.recipe.load import flatten, load_packaged_study, load_recipe
from klrepro.recipe.own_files import public_recipe
from klrepro.record.manifest import Departure, ReportNotes


def report_notes(plan: Plan, run: Run) -> ReportNotes:
    """They go into the record, since that study's file may change in a later release."""
    options = plan.report
    departures = _departures(run, options.departures_from, options.reasons) if options.departures_from else []
    notes = ReportNotes(**options.model_dump(exclude={"reasons"}), departures=departures)
    if not (cell := plan.cells.get(run.arm)):
        return notes
    public = dict(flatten(public_recipe(run.recipe).model_dump()))  # a value may be a path
    values = {key: public.get(key, value) for key, value in cell.values.items()}
    sections = list(dict.fromkeys([*notes.sections, "grid"]))
    return notes.model_copy(update={"cell_of": cell.arm, "cell": values, "sections": sections})


def _departures(run: Run, name: str, reasons: dict[str, str]) -> list[Departure]:
    study = load_packaged_study(name)
    original = load_recipe(study, run.arm if run.arm in study.arms else study.arms[0], {})
    theirs, ours = (
        dict(flatten(public_recipe(recipe).model_dump() | {"precision": recipe.dtype}))
        | {"rollout.engine": recipe.rollout_engine, "arithmetic": arithmetic_of(recipe)}
        for recipe in (original, run.recipe)
    )
    return [
        # The study's reason is for its own value, and not for one that the user has set.
        Departure(key=key, there=theirs.get(key), here=value, why="" if key in run.changes else reasons.get(key, ""))
        for key, value in ours.items()
        if value != theirs.get(key) and key != "verl"  # that one is there only while it is empty
    ]
