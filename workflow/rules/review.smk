rule verify:
    """Score the stored answers again, and recompute the summaries and the reports."""
    input:
        study.products if study else [],
    log:
        jobs.logs / "verify.log",
    localrule: True
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} verify"


rule publish:
    """Upload a study to W&B, and build a Report."""
    input:
        study.products if study else [],
    log:
        jobs.logs / "publish.log",
    localrule: True
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} publish"
