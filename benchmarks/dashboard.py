"""The dashboard of a very long run, beside that of a short one, in Chromium. The events are made up."""

import argparse
import statistics
import time
from contextlib import ExitStack

from benchmarks.common import report
from swarm.web.run_summary import RunSummary
from tests.support.browser import driver, launch, new_page
from tests.support.dashboards import get, long_run, showing

SIZES = {"short": (1000, 10, 16), "long": (100_000, 1000, 256)}
# The page draws itself anew when its window changes. Reading a size makes the browser lay it out.
REDRAW = """() => {
  const start = performance.now();
  dispatchEvent(new Event("resize"));
  document.body.offsetHeight;
  return (performance.now() - start) / 1000;
}"""


def measure(page, url):
    """Return the seconds that each thing takes."""
    seconds = {}
    start = time.perf_counter()
    get(f"{url}/api/state?incidents=3&scalar=margin")
    seconds["the server's answer"] = time.perf_counter() - start
    start = time.perf_counter()
    page.goto(url)
    page.locator("#scalar-chart path").wait_for()
    seconds["opening the page"] = time.perf_counter() - start
    seconds["drawing a refresh"] = page.evaluate(REDRAW)
    page.click("#more-incidents")
    if page.is_visible("#more-workers"):
        page.click("#more-workers")
    page.locator("#incidents li").nth(3).wait_for()
    seconds["the same, with all workers and more incidents"] = page.evaluate(REDRAW)
    start = time.perf_counter()
    with page.expect_response(lambda response: "first=" in response.url):
        page.press("#loss-chart svg", "+")
    page.evaluate("new Promise((done) => requestAnimationFrame(done))")
    seconds["a zoom"] = time.perf_counter() - start
    page.goto("about:blank")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        urls = {}
        for name, size in SIZES.items():
            events = list(long_run(*size, now=time.time()))
            summary = RunSummary()
            start = time.perf_counter()
            for event in events:
                summary.add(event)
            report(f"{name} run: folding {len(events):,} events", f"{time.perf_counter() - start:.2f} s")
            urls[name] = stack.enter_context(showing(summary))
        chromium = stack.enter_context(launch(stack.enter_context(driver())))
        page = stack.enter_context(new_page(chromium))
        results = [{name: measure(page, url) for name, url in urls.items()} for _ in range(rounds)]
    for what in results[0]["long"]:
        short, long = (statistics.median(result[name][what] for result in results) for name in SIZES)
        report(what, f"{1000 * long:.0f} ms", f"{long / short:.1f}x the short run's {1000 * short:.0f} ms")


if __name__ == "__main__":
    main()
