rule report:
    input:
        study.run_markers,
        # Snakemake does not follow imports. Listing the code makes a scorer fix rescore, without retraining.
        study.analysis_sources,
    output:
        study.reports,
    log:
        study.logs / "report.log",
    conda:
        "../environment.yml"
    params:
        job=study.job_command,
    shell:
        "{params.job:q} --log {log:q} report"
