# snakemake --cores all reproduce [--config study=NAME base=NAME seeds=N arms=A,B gsm8k=DIR model=NAME_OR_DIR ...]
# snakemake --cores all verify | publish [--config study=NAME]
from snakemake.utils import min_version

from klrepro.review import open_review
from klrepro.scheduling import only_reviews, requested_targets
from klrepro.workflow import open_workflow

min_version("9.27")

targets = requested_targets()
if only_reviews(targets):
    study = None
    jobs = open_review(config, targets)
else:
    # Chooses the study, refuses what cannot run, and says what will.
    study = open_workflow(config)
    jobs = study.jobs

    rule reproduce:
        input:
            study.products,

    include: "data/data.smk"
    include: "recipes/train.smk"
    include: "eval/report.smk"


include: "eval/review.smk"


onstart:
    jobs.begin(logger)
    if study:
        study.write_roster()


onerror:
    jobs.exit_as_the_job_did()
