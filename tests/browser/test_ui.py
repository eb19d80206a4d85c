"""MLflow's UI in a real browser, from the link that `ui` prints."""

import re
import shutil

import pytest

pytestmark = pytest.mark.browser

PLAN = """
matrix:
  size: [3, 5]
steps:
  stimuli: {task: vignettes.build, params: {set_sizes: $size, sets: 3, rotations: 1}}
  recall: {task: vignettes.score, params: {model: openai-community/gpt2, vignettes: $stimuli}}
  report: {task: vignettes.report, params: {scores: $recall}, gather: all}
"""
OFFLINE = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def test_runs_can_be_told_apart_filtered_compared_and_previewed(project):
    from playwright.sync_api import expect, sync_playwright

    project.write("plan.yaml", PLAN)
    project.cli("run", "plan.yaml")
    runs, server = project.runs(), project.start("ui", "--port", "0")
    (link,) = server.until(lambda: re.findall(r"plan: (http\S+)", server.output))
    experiment = link.partition("/runs?")[0]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page(
            viewport={"width": 1500, "height": 900}
        )
        page.goto(link)
        for name in runs:
            expect(page.get_by_role("link", name=name, exact=True)).to_be_visible()
        page.screenshot(path=project.folder / "runs.png")

        search = page.get_by_placeholder("metrics.rmse")
        search.fill("params.size = '5'")
        search.press("Enter")
        expect(page.get_by_role("link", name="recall size=3")).to_have_count(0)
        expect(page.get_by_role("link", name="recall size=5")).to_be_visible()

        compared = [runs[f"recall size={size}"].info for size in (3, 5)]
        page.goto(
            f'{link.partition("#")[0]}#/compare-runs?runs=["{compared[0].run_id}","{compared[1].run_id}"]&experiments=["{compared[0].experiment_id}"]'
        )
        expect(page.get_by_role("link", name="repeat_surprisal/permute")).to_be_visible()

        artifacts = f"{experiment}/runs/{runs['report'].info.run_id}/artifacts"
        page.goto(f"{artifacts}/report.html")
        expect(page.frame_locator("iframe").get_by_role("heading", name="Surprisal along the lists")).to_be_visible()
        page.screenshot(path=project.folder / "report.png")
        page.get_by_text("summary.preview.csv").click()
        expect(page.get_by_text("bootstrap over noun sets").first).to_be_visible()
        page.get_by_text("figures", exact=True).click()
        page.get_by_text("1-surprisal-along-the-lists.png").click()
        page.wait_for_function(
            "[...document.images].some(image => image.src.startsWith('blob:') && image.naturalWidth > 500)"
        )
    server.process.terminate()
    server.finish()
