# Snakemake deletes a job's declared outputs before it starts, so the record is not among them: only a marker is.
rule train:
    input:
        ancient(study.problem_files),
        ancient(study.model_marker),
    output:
        touch(study.run_marker("{arm}", "{seed}")),
    log:
        jobs.logs / "{arm}-{seed}.log",
    wildcard_constraints:
        arm="[^/]+",
        seed=r"\d+",
    conda:
        "../environment.yml"
    # One run at a time: each takes all the devices that its recipe names.
    threads: workflow.cores
    priority: lambda wildcards: study.priority(wildcards.arm, int(wildcards.seed))
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} train {wildcards.arm:q} {wildcards.seed}"
