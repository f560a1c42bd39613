# One job for the few-shot baseline and every export, since loading torch is most of a small evaluation.
rule evaluate:
    """Evaluate the exported actors again, and the starting model with worked examples."""
    input:
        runs=[RESULTS / "{study}" / run.arm / f"seed-{run.seed}/status.txt" for run in study.plan.runs],
        problems=ancient(rules.problems.output),
    output:
        touch(RESULTS / "{study}/evaluations/finished"),
    log:
        SCRATCH / "{study}/logs/evaluate.log",
    threads: allocation.for_evaluation.threads(CORES)
    resources:
        **allocation.for_evaluation.resources,
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} evaluate"


rule report:
    """Score the records, and write the summary, the reports, the tables and every figure."""
    input:
        evaluations=RESULTS / "{study}/evaluations/finished",
        # Snakemake does not follow imports. Listing the code makes a scorer fix rescore, without retraining.
        code=study.analysis_sources,
    output:
        summary=RESULTS / "{study}/summary.json",
        html=report(RESULTS / "{study}/report.html", category="Report"),
        markdown=RESULTS / "{study}/report.md",
        tables=report([RESULTS / "{study}/tables/main.csv", RESULTS / "{study}/tables/main.tex"], category="Tables"),
    log:
        SCRATCH / "{study}/logs/report.log",
    localrule: True
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} report"


# Which figures a study has depends on its records, so the rule above cannot declare them.
rule figure:
    """Draw one figure."""
    input:
        RESULTS / "{study}/summary.json",
    output:
        report(RESULTS / "{study}/figures/{name}.{format,png|pdf}", category="Figures"),
    log:
        SCRATCH / "{study}/logs/figure-{name}-{format}.log",
    localrule: True
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} figure {output:q}"
