rule verify:
    input:
        study.products if study else [],
    log:
        jobs.logs / "verify.log",
    localrule: True
    conda:
        "../environment.yml"
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} verify"


rule publish:
    input:
        study.products if study else [],
    log:
        jobs.logs / "publish.log",
    localrule: True
    conda:
        "../environment.yml"
    params:
        job=jobs.command,
    shell:
        "{params.job:q} --log {log:q} publish"
