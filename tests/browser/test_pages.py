"""Each kind of report in a real browser, on a desk and on a phone."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator import Gathered, run_task
from orchestrator.task.registry import Registry
from tests.browser.test_ui import OFFLINE

pytestmark = pytest.mark.browser

# A figure's text is 8.5 points, and its PNG has 200 pixels an inch.
MEASURE = """async () => {
    const images = await Promise.all([...document.images].map(async image => {
        const bitmap = await createImageBitmap(await (await fetch(image.currentSrc)).blob());
        return 8.5 / 72 * 200 * image.clientWidth / bitmap.width;
    }));
    return {overflow: document.documentElement.scrollWidth - window.innerWidth, images};
}"""


@pytest.fixture(scope="module")
def pages(trainings, gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")

    def run(name, **params):
        return run_task(Registry().find(name).model_validate(params), folder)

    stimuli = run("vignettes.build", sets=6, rotations=1, set_sizes=[3, 5])
    heads = [{"layer": layer, "head": head} for layer in (0, 5) for head in (1, 5)]
    ablated = [
        replace(
            run(
                "vignettes.score",
                model=gpt2,
                vignettes=stimuli,
                ablation={"kind": "silence", "heads": [[*at.values()]]},
            ),
            axes=at,
        )
        for at in heads
    ]
    scores = {"intact": run("vignettes.score", model=gpt2, vignettes=stimuli), "ablated": Gathered(tuple(ablated))}
    evaluations = [
        replace(
            run("mt.evaluate", model=trainings.run("translator", memory=memory, seed=seed, epochs=8)),
            axes={"decoder": name, "seed": seed},
        )
        for name, memory in {"plain": None, "memory": {"size": 3, "schedule": {"after": 1, "every": 2}}}.items()
        for seed in (1, 2)
    ]
    contrast = {"of": "label", "levels": ["ablated", "intact"], "where": {"condition": "repeat"}}
    figures = [
        {"x": "head", "y": "layer", "where": {"set_size": 5}},
        {"x": "condition", "kind": "bar", "color": "set_size"},
    ]
    reports = {
        "vignettes": run("vignettes.report", scores=scores, contrasts=[contrast]),
        "translation": run(
            "mt.report", evaluations=Gathered(tuple(evaluations)), over="seed", baseline={"decoder": "plain"}
        ),
        "any": run(
            "report",
            results=scores,
            table="items",
            values="second_surprisal",
            clusters="noun_set",
            contrasts=[contrast],
            by="condition",
            figures=figures,
        ),
    }
    return {name: result.folder / "report.html" for name, result in reports.items()}


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("kind", ["vignettes", "translation", "any"])
def test_a_page_fits_the_screen_and_its_figures_can_be_read(pages, kind, width):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.goto(pages[kind].as_uri())
        found = page.evaluate(MEASURE)
        assert page.locator("h2").first.inner_text() == "What was compared"
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{kind}-{width}.png"), full_page=True)
    assert found["overflow"] <= 0 and found["images"] and min(found["images"]) >= 10
