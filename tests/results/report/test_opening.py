"""How every report opens, and the author's finding."""

import pytest
from markdown_it import MarkdownIt

from klrepro.results.analysis.finding import MAX_CHARACTERS
from klrepro.results.analysis.study import analyse
from klrepro.results.report.content import build_report
from klrepro.results.report.render import write_reports
from klrepro.results.verify.study import verify_study
from klrepro.tools.share.pack import pack_study, unpack_study
from klrepro.util.errors import InputError
from klrepro.util.files import read_json
from records import SMALL, write_record


@pytest.fixture
def study(tmp_path):
    write_record(tmp_path, settings=f"{SMALL} precision=bfloat16 lora.rank=4")
    return tmp_path / "mini"


def opening_of(folder):
    return build_report(analyse(folder), None).opening


def blocks_before_the_sources(folder):
    return (folder / "report.md").read_text().partition("\nSources:")[0].strip().split("\n\n")


def test_it_opens_with_the_question_what_ran_the_finding_a_table_and_a_figure(study):
    (study / "finding.txt").write_text("It learns\nthe format.\n")
    assert write_reports(study)["finding"]["text"] == "It learns the format."
    question, what_ran, finding, untested, table, _, figure, _ = blocks_before_the_sources(study)
    assert question.startswith("# Does the trainer teach")
    assert what_ran == (
        "Study mini: a tiny Qwen2 with LoRA on generated word problems (not GSM8K), in bfloat16, with 1 seed an arm."
    )
    assert finding == "**The author's finding:** It learns the format."
    assert "NOT TESTED" in untested
    assert "| kl_ppo | 1 | 20.0% (5.7 to 51.0) | 60.0% (31.3 to 83.2) |" in table
    assert figure.startswith("![")
    assert verify_study(study).faults == []


def test_without_a_finding_the_table_stands_alone(tmp_path):
    write_record(tmp_path, "controls", "true_reward")
    assert write_reports(tmp_path / "controls")["finding"] is None
    _, _, table, _, figure, _ = blocks_before_the_sources(tmp_path / "controls")
    assert table.startswith("| Arm |")
    assert "figures/gains.png" in figure


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_finding_stays_text_however_it_is_saved(study, encoding):
    text = "<b>é</b> [a](https://example.org) | *b*"
    (study / "finding.txt").write_bytes(f"{text}\r\n".encode(encoding))
    write_reports(study)
    rendered = MarkdownIt().render(blocks_before_the_sources(study)[2])
    assert "&lt;b&gt;é&lt;/b&gt; [a](https://example.org) | *b*</p>" in rendered


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "said"), [(b"a" * (MAX_CHARACTERS + 1), "too long"), (b" " * 10**6, "too long"), (b"\xe9", "UTF-8")]
)
def test_a_finding_that_cannot_be_shown_is_refused(study, content, said):
    (study / "finding.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"finding.txt.*{said}"):
        write_reports(study)


def test_a_finding_is_marked_once_the_runs_have_changed_and_until_it_is_edited(study):
    (study / "finding.txt").write_text("One seed learns.")
    write_reports(study)
    write_record(study.parent, arm="grpo")
    (study / "summary.json").unlink()  # as Snakemake does
    assert write_reports(study)["finding"]["is_outdated"]
    assert "from before the runs changed" in blocks_before_the_sources(study)[2]
    assert verify_study(study).faults == []
    pack_study(study, study.with_name("packed"))
    assert read_json(study.with_name("packed") / "summary.json")["finding"]["is_outdated"]

    (study / "finding.txt").write_text("Both arms learn.")
    (fault, *_) = verify_study(study).faults
    assert "finding.text" in fault
    assert opening_of(study).credit == "The author's finding:"


def test_a_packed_studys_finding_is_edited_beside_its_archive_and_never_lost(study, tmp_path):
    packed = tmp_path / "packed"
    (study / "finding.txt").write_text("First.")
    pack_study(study, packed)
    (packed / "finding.txt").write_text("Second.")
    assert "finding.txt is not the one in" in verify_study(packed).faults[0]
    with pytest.raises(InputError, match="would be lost"):
        pack_study(study, packed)

    pack_study(packed, packed)
    assert verify_study(packed).faults == []
    unpack_study(packed / "records.zip", tmp_path / "unpacked")
    assert opening_of(tmp_path / "unpacked").finding == "Second."
    write_reports(tmp_path / "unpacked")
    assert not (tmp_path / "unpacked/edited").exists()
