# snakemake --cores all reproduce [--config study=NAME base=NAME seeds=N arms=A,B gsm8k=DIR model=NAME_OR_DIR ...]
# snakemake --cores all verify | publish [--config study=NAME]
from snakemake.utils import min_version

from klrepro.admission import open_workflow
from klrepro.allocation import SLOTS
from klrepro.config_files import check_config_files
from klrepro.resubmission import FailedJobs
from klrepro.review import open_review
from klrepro.scheduling import read_invocation
from klrepro.terminal import errors_as_messages

min_version("9.27")

with errors_as_messages():
    check_config_files(workflow.overwrite_configfiles)
invocation = read_invocation()
if invocation.only_reviews:
    study = None
    jobs = open_review(config, invocation.targets)
else:
    study, allocation = open_workflow(config, invocation)
    jobs = study.jobs
    workflow.register_resource(SLOTS, allocation.at_once)

    rule reproduce:
        input:
            study.products,

    include: "data/data.smk"
    include: "recipes/train.smk"
    include: "eval/report.smk"


include: "eval/review.smk"


onstart:
    if study and invocation.submits_jobs:
        logger.addFilter(FailedJobs(rules.train.rule, study.records_by_log, jobs.failure_note))
    jobs.begin(logger)
    if study:
        study.write_roster()


onerror:
    jobs.exit_as_the_job_did()
