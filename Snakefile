# snakemake --cores all reproduce [--config study=NAME seeds=N arms=A,B gsm8k=DIR model=NAME_OR_DIR ...]
from snakemake.utils import min_version

from klrepro.workflow import open_workflow

min_version("9.27")

# Chooses the study, refuses what cannot run, and says what will.
study = open_workflow(config)


rule reproduce:
    input:
        study.reports,


include: "data/data.smk"
include: "recipes/train.smk"
include: "eval/report.smk"


onstart:
    logger.addFilter(study.is_worth_showing)


onerror:
    study.exit_as_the_job_did()
