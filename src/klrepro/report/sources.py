"""Links to what a study rests on."""

import re
from urllib.parse import urlsplit

from klrepro.analysis.study import Study
from klrepro.report.parts import Link
from klrepro.tasks.prepare import TASKS

POST_URL = "https://blog.hotdry.top/posts/2025/11/30/kl-regularized-ppo-threshold-multi-gpu-verl/"


def study_sources(study: Study, about_the_post: bool = True) -> list[Link]:
    model, links = study.first.model, []
    if about_the_post:
        links.append(Link("the blog post under test", POST_URL))
    links.append(Link("verl", "https://github.com/volcengine/verl"))
    if re.fullmatch(r"[0-9a-f]{40}", model.revision):  # a commit of the hub; a folder has a digest instead
        links.append(Link(model.name, f"https://huggingface.co/{model.name}/tree/{model.revision}"))
    tasks = [study.transfer_task] if study.transfer else []
    if not study.first.config["recipe"]["data"].get("source"):
        tasks.append(study.first.dataset.name)
    if about_the_post:
        tasks.append("gsm8k")
    return links + [Link(TASKS[name].title, TASKS[name].url) for name in dict.fromkeys(tasks) if TASKS[name].url]


def short_link(url: str) -> Link:
    """Named for its site, and on a hub for its repository too."""
    address = urlsplit(url)
    repository = address.path.split("/")[1:3] if address.netloc in ("github.com", "huggingface.co") else []
    return Link("/".join([address.netloc or url, *repository]), url)
