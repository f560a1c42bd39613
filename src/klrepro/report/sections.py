"""From a template in wording/ to a section.

A template sets `title`. It may set `shown`, `notes` and `command`, and `charts` and `tables`, which give a caption for
each name. It may define the macros `text` and `answer`.
"""

from functools import partial
from typing import Any

from klrepro.evidence.describe import NOT_OURS
from klrepro.evidence.findings import find_accuracy
from klrepro.evidence.ledger import load_ledger
from klrepro.report.charts import make_chart
from klrepro.report.claims import claims_in_plain_words
from klrepro.report.incidents import tell_incidents
from klrepro.report.method import describe_decoding, describe_reward, describe_sampling
from klrepro.report.names import arm_labels, model_label, problems_label
from klrepro.report.parts import Section
from klrepro.report.repeat import command_to_repeat
from klrepro.report.results import Results, by_arm, mean_change, mean_pass_at, start_scores
from klrepro.report.tables import make_table
from klrepro.report.templates import WORDING
from klrepro.report.training_charts import has_common_kl, reward_parts
from klrepro.tasks.graders import summary_of
from klrepro.util.wording import paragraph


def make_section(name: str, results: Results, folded: bool = False) -> Section | None:
    """None if the study has nothing to show in it."""
    template = fill(name, results)
    if not getattr(template, "shown", True):
        return None
    charts, tables = (getattr(template, kind, {}) for kind in ("charts", "tables"))
    return Section(
        title=paragraph(template.title),
        text=paragraph(getattr(template, "text", str)()),
        charts=[make_chart(key, results, paragraph(caption)) for key, caption in charts.items() if caption],
        tables=[make_table(key, results, paragraph(text)) for key, text in tables.items() if text is not None],
        command=getattr(template, "command", ""),
        notes=getattr(template, "notes", ()),
        answer=paragraph(getattr(template, "answer", str)()) if results.summary.arms else "",
        folded=folded,
        name=name,
    )


def fill(name: str, results: Results) -> Any:
    """The template's variables and macros."""
    study = results.study
    known = {
        "results": results,
        "summary": results.summary,
        "protocol": study.protocol,
        "first": study.first,
        "trains": study.trains,
        "labels": arm_labels(study),
        "model": model_label(study.first.model.name),
        "dataset": problems_label(study.first.dataset.name),
        "how_it_grades": summary_of(results.summary.grader),
        "second_test_set": problems_label(study.transfer_task),
        "by_arm": by_arm,
        "mean_change": mean_change,
        "mean_pass_at": mean_pass_at,
        "not_ours": NOT_OURS,
        "what_others_found": partial(_what_others_found, results),
        "claims": partial(claims_in_plain_words, study, results.summary.claims),
    }
    of_the_study = (
        *(describe_decoding, describe_reward, describe_sampling),
        *(command_to_repeat, has_common_kl, reward_parts, start_scores, tell_incidents),
    )
    known |= {function.__name__: partial(function, study) for function in of_the_study}
    return WORDING.get_template(f"{name}.j2").make_module(known)


def _what_others_found(results: Results) -> object:
    return find_accuracy("accuracy", {entry.id: entry for entry in load_ledger().entries}, results.study.protocol)
