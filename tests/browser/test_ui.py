"""MLflow's UI in a real browser, from the link that `ui` prints."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

pytestmark = pytest.mark.browser

PLAN = """
matrix:
  size: [3, 5]
  rate: [1, 99]
steps:
  stimuli: {task: vignettes.build, params: {set_sizes: $size, sets: 6, rotations: 1}}
  recall: {task: vignettes.score, params: {model: distilbert/distilgpt2, vignettes: $stimuli}}
  report: {task: vignettes.report, params: {scores: $recall}, gather: all}
  fit: {task: toy.fit, params: {rate: $rate, seed: $size}}
  sum: {task: toy.sum}
"""
OFFLINE = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def test_runs_can_be_told_apart_filtered_compared_and_previewed(project):
    from playwright.sync_api import expect, sync_playwright

    project.plan(PLAN)
    project.interrupt("step 3", "--only", "sum", mlflow=True)
    project.cli("run", "plan.yaml", code=1)
    project.cli("run", "plan.yaml", "--force", "report", code=1)
    runs, server = project.runs(), project.start("ui", "--port", "0")
    (link,) = server.until(lambda: re.findall(r"plan: (http\S+)", server.output))
    experiment = link.partition("/runs?")[0]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page(
            viewport={"width": 1500, "height": 900}
        )
        page.goto(link)
        for run in runs.values():
            expect(page.get_by_role("link", name=run.info.run_name, exact=True)).to_have_count(1)
        page.screenshot(path=project.folder / "runs.png")

        search = page.get_by_placeholder("metrics.rmse")
        search.fill("params.size = '5'")
        search.press("Enter")
        expect(page.get_by_role("link", name="recall 3")).to_have_count(0)
        expect(page.get_by_role("link", name="recall 5")).to_be_visible()

        compared = [runs[f"recall size={size}"].info for size in (3, 5)]
        page.goto(
            f'{link.partition("#")[0]}#/compare-runs?runs=["{compared[0].run_id}","{compared[1].run_id}"]&experiments=["{compared[0].experiment_id}"]'
        )
        expect(page.get_by_role("link", name="repeat_surprisal/permute")).to_be_visible()

        expect(page.get_by_text("Parallel Coordinates Plot")).to_be_visible()

        page.goto(f"{experiment}/runs/{runs['fit size=3 rate=99'].info.run_id}")
        expect(page.get_by_text("it diverged").first).to_be_visible()
        page.goto(f"{experiment}/runs/{runs['recall size=5'].info.run_id}")
        expect(page.get_by_text("Reported in")).to_be_visible()
        page.screenshot(path=project.folder / "run.png")
        page.goto(link.partition("#")[0] + page.get_by_role("link", name="stimuli size=5").first.get_attribute("href"))
        expect(page.get_by_role("link", name="stimuli 5", exact=True)).to_be_visible()
        expect(page.get_by_role("link", name="stimuli 3", exact=True)).to_have_count(0)

        artifacts = f"{experiment}/runs/{runs['report'].info.run_id}/artifacts"
        page.goto(f"{artifacts}/report.html")
        expect(page.frame_locator("iframe").get_by_role("heading", name="Surprisal along the lists")).to_be_visible()
        page.screenshot(path=project.folder / "report.png")
        page.get_by_text("summary.preview.csv").click()
        expect(page.get_by_text("over noun sets").first).to_be_visible()
        page.get_by_text("figures", exact=True).click()
        page.get_by_text("2-surprisal-along-the-lists.png").click()
        page.wait_for_function(
            "[...document.images].some(image => image.src.startsWith('blob:') && image.naturalWidth > 500)"
        )
    server.process.terminate()
    server.finish()


def test_an_exported_folder_has_no_broken_link_after_a_move(project):
    from playwright.sync_api import sync_playwright

    project.plan(PLAN.replace("size: [3, 5]", "size: {a b/c: 3, '50%#?': 5}"))
    project.run("--partial", code=1)
    project.call("export", "plan.yaml", "out")
    moved = (project.folder / "out").rename(project.folder / "else where")
    shutil.rmtree(project.workspace)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        page.goto((moved / "index.html").as_uri())
        page.screenshot(path=project.folder / "index.png", full_page=True)
        links = page.evaluate("[...document.links].map(link => link.href)")
        assert len(links) > 20 and all(Path(unquote(urlsplit(link).path)).is_file() for link in links)
        page.get_by_role("link", name="report.html").click()
        page.wait_for_function("document.images.length && [...document.images].every(image => image.naturalWidth)")
