# Only a marker is declared, in both rules: Snakemake deletes a job's declared outputs before it starts.
rule rehearse:
    input:
        ancient(study.problem_files),
        ancient(study.model_marker),
    output:
        touch(study.folders.rehearsals(study.plan.folder) / "{arm}-{digest}/.done"),
    log:
        jobs.logs / "rehearse-{arm}-{digest}.log",
    wildcard_constraints:
        arm="[^/]+",
        digest="[0-9a-f]+",
    conda:
        "../environment.yml"
    threads: allocation.threads(workflow.cores)
    resources:
        **allocation.resources,
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} rehearse {wildcards.arm:q}"


rule train:
    input:
        ancient(study.problem_files),
        ancient(study.model_marker),
        ancient(study.pending_rehearsals),
    output:
        touch(study.run_marker("{arm}", "{seed}")),
    log:
        study.run_log("{arm}", "{seed}"),
    wildcard_constraints:
        arm="[^/]+",
        seed=r"\d+",
    conda:
        "../environment.yml"
    threads: allocation.threads(workflow.cores)
    resources:
        **allocation.resources,
    priority: lambda wildcards: study.priority(wildcards.arm, int(wildcards.seed))
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} train {wildcards.arm:q} {wildcards.seed}"
