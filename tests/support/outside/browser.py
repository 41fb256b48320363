import contextlib

from playwright.async_api import async_playwright

from tests.support.outside.programs import program


@contextlib.asynccontextmanager
async def browser_page(**options):
    """A page in Chromium. It notes what it requests in `urls`, and what goes wrong in `errors`."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page = await browser.new_page(**options)
        page.urls, page.errors = set(), []
        page.on("request", lambda request: page.urls.add(request.url))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda note: note.type == "error" and page.errors.append(note.text))
        try:
            yield page
        finally:
            await browser.close()
