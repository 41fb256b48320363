"""What must hold of a container, whoever has started it."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.answers import COMPLETIONS, events_of, request_for, text_of
from tests.support.engines import MODEL, STORY
from tests.support.metrics import Scrape
from tests.support.waiting import until


def outlives(http, engines, end, tokens=80):
    """Have `end` befall the engine that writes a stream. Returns that, and what `end` returns."""

    def writers():
        scrapes = {each: Scrape(each.http.get("/metrics").text) for each in engines}
        return [each for each, scrape in scrapes.items() if scrape("vllm:num_requests_running")]

    body = request_for(COMPLETIONS, MODEL, STORY, tokens, stream=True, ignore_eos=True)
    unbroken = text_of(events_of(http.post(COMPLETIONS, json=body).text))
    until(lambda: not writers())
    with http.stream("POST", COMPLETIONS, json=body) as stream, ThreadPoolExecutor() as pool:
        chunks = stream.iter_text()
        text = next(chunks)
        (victim,) = until(writers)
        ending = pool.submit(end, victim)
        *_, usage, done = events = events_of(text + "".join(chunks))
    assert (usage["usage"]["completion_tokens"], done, text_of(events)) == (
        tokens,
        "[DONE]",
        unbroken,
    )
    return victim, ending.result()


def vllm_of(engine):
    """The process that `baton engine` has become."""
    (child,) = engine.processes()[0].children()
    assert "--kv-transfer-config" in child.cmdline()
    return child


def check_that_it_reaps(container):
    first = container.processes()[0]
    container.exec("sh", "-c", "sleep 600 >/dev/null 2>&1 &")
    (orphan,) = until(lambda: [each for each in first.children() if each.name() == "sleep"])
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid))  # a zombie would keep its id
