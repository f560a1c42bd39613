rule problems:
    output:
        study.problem_files,
    log:
        jobs.logs / "problems.log",
    localrule: True
    conda:
        "../environment.yml"
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} problems"


rule model:
    input:
        # Not read. Waiting for the problems means that a bad gsm8k folder is found before a large download.
        ancient(study.problem_files),
    output:
        touch(study.model_marker),
    log:
        jobs.logs / "model.log",
    localrule: True
    conda:
        "../environment.yml"
    threads: workflow.cores
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} model"
