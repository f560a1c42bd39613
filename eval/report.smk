# One job for the few-shot baseline and every export, since loading torch is most of a small evaluation.
rule evaluate:
    input:
        study.run_markers,
        ancient(study.problem_files),
    output:
        touch(study.evaluation_marker),
    log:
        jobs.logs / "evaluate.log",
    conda:
        "../environment.yml"
    threads: allocation.threads(workflow.cores)
    resources:
        **allocation.for_evaluation.resources,
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} evaluate"


rule report:
    input:
        study.evaluation_marker,
        # Snakemake does not follow imports. Listing the code makes a scorer fix rescore, without retraining.
        study.analysis_sources,
    output:
        study.reports,
    log:
        jobs.logs / "report.log",
    localrule: True
    conda:
        "../environment.yml"
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} report"
