"""Frame times while the gallery scrolls through all of Corel-10k in headless Chromium. Needs the dev extra."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import encdb
from encdb import ingest
from tests.browser import launch_options, serving
from tests.photos import Swatch

# For each frame: the milliseconds since the last, and the share of the tiles in the window that are still blank.
SCROLL = """async ([speed, seconds]) => {
  const frames = [], start = await new Promise(requestAnimationFrame), from = scrollY;
  const end = document.documentElement.scrollHeight - innerHeight - 1;
  for (let last = start; scrollY < end && last - start < 1000 * seconds; ) {
    const now = await new Promise(requestAnimationFrame);
    const seen = [...document.querySelectorAll(".tile")].filter((tile) => {
      const { top, bottom } = tile.getBoundingClientRect();
      return bottom > 0 && top < innerHeight;
    });
    frames.push([now - last, seen.filter((tile) => !tile.matches(".filled")).length / (seen.length || 1)]);
    scrollTo(0, from + (speed * (now - start)) / 1000);
    last = now;
  }
  return frames;
}"""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench gallery", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    data = parser.parse_args(arguments).data
    with tempfile.TemporaryDirectory() as folder, encdb.create(folder, encdb.Key.generate(), extractor=Swatch()) as db:
        ingest.add(db, data / "corel10k")
        with serving(db) as gallery, sync_playwright() as playwright:
            page = playwright.chromium.launch(**launch_options()).new_page(viewport={"width": 1280, "height": 800})
            started = time.perf_counter()
            page.goto(gallery.url)
            page.locator(".filled").first.wait_for()
            print(f"{len(db):,} photos; the first tiles show after {time.perf_counter() - started:.2f} s")
            print("pixels a second  frames  median ms  p99 ms  blank tiles")
            for speed, seconds in (2_000, 10), (10_000, 60):
                times, blank = np.array(page.evaluate(SCROLL, [speed, seconds])).T
                median, worst = np.percentile(times, [50, 99])
                print(f"{speed:15,}  {len(times):6}  {median:9.1f}  {worst:6.1f}  {blank.mean():11.1%}")
