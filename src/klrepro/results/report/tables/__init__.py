"""Every table, by the name under which the templates ask for it and `verify` recomputes it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from klrepro.results.report.parts import Table
from klrepro.results.report.results import Results
from klrepro.results.report.tables import comparisons, scores, setup, training

# A change to the rows or the columns of one of these takes a new REPORT_VERSION. Their words may change freely.
RECOMPUTED: dict[str, Callable[[Results], Table]] = {
    "what_ran": setup.what_ran,
    "methods": setup.methods,
    "provenance": setup.provenance,
    "verdicts": scores.verdicts,
    "accuracy": scores.accuracy,
    "end_of_stable_phase": scores.end_of_stable_phase,
    "reference": scores.beside_the_reference,
    "gains": scores.gains,
    "rewards": scores.gains_by_reward,
    "baseline": scores.baseline,
    "against_baseline": scores.against_baseline,
    "start": scores.start,
    "runs": scores.runs,
    "reevaluations": scores.reevaluations,
    "sampled_strict": partial(scores.sampled, "strict"),
    "sampled_lenient": partial(scores.sampled, "lenient"),
    "transfer": scores.transfer,
    "grid": comparisons.grid,
    "examples": scores.examples,
    "comparisons": comparisons.final_scores,
    "tests_at_equal_samples": comparisons.tests_at_equal_samples,
    "rewards_at_equal_samples": comparisons.rewards_at_equal_samples,
    "kl_pull": comparisons.kl_pull,
    "collapse": comparisons.collapse,
    "collapse_by_rule": comparisons.collapse_by_rule,
    "stability": training.stability,
    "kl": training.kl,
    "groups": training.groups,
    "time": training.time,
    "settling": training.settling,
    "kl_target": partial(training.by_arm, [training.SATURATED, training.OWN_KL]),
    "overlap": partial(training.by_arm, [training.IDLE, training.KL_VARIANCE, training.SPEED]),
    "throughput": partial(training.by_arm, [training.SPEED, training.MEMORY, training.UTILISATION]),
}
# These follow what later releases may change, such as the published runs. Only the report's checksum covers them.
QUOTED: dict[str, Callable[[Results], Table]] = {
    "rescored": scores.rescored,
    "departures": setup.departures_from_the_post,
    "departures_from_study": setup.departures_from_study,
    "others_runs": setup.others_runs,
    "published_scores": setup.published_scores,
    "published_for_the_model": setup.published_for_the_model,
    "beside_the_claim": setup.beside_the_claim,
}


def make_table(name: str, results: Results, caption: str = "") -> Table:
    build = (RECOMPUTED | QUOTED)[name]
    return replace(build(results), name=name, caption=caption)
