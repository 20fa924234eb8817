"""Headless Chromium, and the checks that every state of a page must pass."""

import os
import shlex
import shutil
from contextlib import closing, contextmanager

import pytest

from tests.support.netns import PUBLIC

PHONE = 390
DESKTOP = 1280
PATIENCE_MILLISECONDS = 60_000
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    f"--host-resolver-rules=MAP swarm.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE {PUBLIC}",
]
_LAYOUT_FAULTS = """() => {
  const shown = [...document.querySelectorAll("body *:not(svg *)")].filter((node) => node.checkVisibility());
  const isCut = (node) => node.tagName !== "INPUT" && node.clientWidth && node.scrollWidth > node.clientWidth + 1;
  const isSmall = (node) => node.matches("button, input, select") && Math.min(node.offsetWidth, node.offsetHeight) < 44;
  const sticksOut = (node) => node.getBoundingClientRect().right > innerWidth;
  const faulty = shown.filter((node) => isCut(node) || isSmall(node) || sticksOut(node));
  return faulty.map((node) => node.outerHTML.slice(0, 99));
}"""


def launch(playwright, prefix=(), folder=None):
    """Start Chromium. With a `prefix`, such as that of a network namespace, it needs a folder for a script."""
    executable = shutil.which("chromium")
    if prefix:
        script = folder / "chromium"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*prefix, executable])} "$@"\n')
        script.chmod(0o755)
        executable = script
    return closing(playwright.chromium.launch(executable_path=executable, args=_QUIET))


@contextmanager
def driver():
    if not shutil.which("chromium"):
        pytest.skip("needs `chromium` on PATH")
    api = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("axe_playwright_python")
    api.expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with api.sync_playwright() as playwright:
        yield playwright


@contextmanager
def new_page(chromium, **options):
    """Yield a page, which must have no script error and ask no other host."""
    problems = []

    def check_console(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    def check_request(request):
        host = request.url.split("/")[2]
        if not host.startswith(("127.", "swarm.test", PUBLIC)):
            problems.append(request.url)

    with closing(chromium.new_page(**options)) as page:
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", check_console)
        page.on("request", check_request)
        try:
            yield page
        finally:
            assert not problems


@contextmanager
def browser():
    with driver() as playwright, launch(playwright) as chromium, new_page(chromium) as page:
        yield page


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise((done) => requestAnimationFrame(done))")


def check(page, name):
    """At both widths nothing is cut, sticks out or is too small to touch, and axe finds nothing, dark or light.

    SWARM_SCREENSHOTS names a folder for pictures.
    """
    from axe_playwright_python.sync_playwright import Axe

    axe = Axe()
    for width, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.emulate_media(color_scheme=scheme)
        resize(page, width)
        if folder := os.environ.get("SWARM_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
        assert page.evaluate(_LAYOUT_FAULTS) == []
        found = axe.run(page, options={"resultTypes": ["violations"]})
        assert not found.violations_count, found.generate_report()
        assert "color-contrast" in [rule["id"] for rule in found.response["passes"]]
    assert not page.locator("img").count()
