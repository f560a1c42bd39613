rule rehearse:
    """The smoke test of one arm: two steps, a save, a resume, an export and an evaluation."""
    input:
        problems=ancient(rules.problems.output),
        model=ancient(rules.model.output),
    output:
        touch(SCRATCH / "{study}/rehearsals/{arm}-{digest,[0-9a-f]+}/passed"),
    log:
        SCRATCH / "{study}/logs/smoke-test-{arm}-{digest}.log",
    threads: allocation.threads(CORES)
    resources:
        **allocation.resources,
    priority: lambda wildcards: study.priority_of_arm(wildcards.arm)
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} smoke_test {wildcards.arm:q}"


rule smoke_test:
    """Smoke-test every arm, and train nothing."""
    input:
        [test.marker for test in study.smoke_tests],


# The record beside status.txt is not declared. Snakemake deletes or restores the outputs of a job that fails,
# and the run could then not resume.
rule train:
    """Train one run, and write its record: manifest.json, metrics.jsonl, events.jsonl and answers/."""
    input:
        problems=ancient(rules.problems.output),
        model=ancient(rules.model.output),
        smoke_tests=ancient(study.pending_smoke_tests),
    output:
        RESULTS / "{study}/{arm}/seed-{seed}/status.txt",
    log:
        SCRATCH / "{study}/logs/{arm}-{seed}.log",
    threads: allocation.threads(CORES)
    resources:
        **allocation.resources,
    priority: lambda wildcards: study.priority(wildcards.arm, int(wildcards.seed))
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} train {wildcards.arm:q} {wildcards.seed}"


# So that a record's file or an absolute path can be asked for, each is the name of a rule that waits for it.
for target, files in files_to_wait_for(study, invocation).items():

    rule:
        name:
            target
        input:
            files,
