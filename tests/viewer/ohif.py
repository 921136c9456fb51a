"""Drives OHIF in a browser tab, and reads its screen and the data that it has loaded."""

from base64 import b64decode
from io import BytesIO

import numpy as np
from PIL import Image

from tests.peers import LOOPBACK, wait_for

TIMEOUT_SECONDS = 180  # every picture is drawn by the CPU
FLAGS = (
    "--use-angle=swiftshader",  # WebGL without a GPU
    "--enable-unsafe-swiftshader",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",  # other hosts do not resolve
)
_SKIP_FIRST_VISIT_DIALOGS = """
    if (location.protocol == 'https:') {
        localStorage.setItem('shownTours', '["basicViewerTour"]');
        sessionStorage.setItem('investigationalUseDialog', 'hidden');
    }
"""
_HELPER_FUNCTIONS = """
    window.shown = () => window.services?.cornerstoneViewportService.getCornerstoneViewport('default');
    window.series = number => window.services?.displaySetService.getActiveDisplaySets()
        .find(one => one.SeriesNumber == number);
    window.instance = id => id && cornerstone.metaData.get('instance', id);
    window.current = () => instance(shown()?.getCornerstoneImage?.()?.imageId);
"""
_IMAGE_BOX = """() => {
    const view = shown(), {imageData, dimensions: [columns, rows]} = view.getImageData();
    const {x, y} = view.element.getBoundingClientRect();
    const corners = [[-0.5, -0.5, 0], [columns - 0.5, rows - 0.5, 0]]
        .map(index => view.worldToCanvas(imageData.indexToWorld(index)));
    const [xs, ys] = [corners.map(at => x + at[0]), corners.map(at => y + at[1])];
    return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}"""
_LABELS = """number => {
    const id = series(number).displaySetInstanceUID;
    const {imageIds} = services.segmentationService.getSegmentation(id).representationData.Labelmap;
    return imageIds.map(id => cornerstone.cache.getImage(id)).map(image => [
        instance(image.referencedImageId).InstanceNumber,
        btoa(Array.from(image.getPixelData(), label => String.fromCharCode(label)).join('')),
    ]);
}"""


class Ohif:
    def __init__(self, browser, origin, credentials):
        self.origin, self.requests, self.errors = origin, [], []
        context = browser.new_context(
            http_credentials=credentials,  # sent only after the node answers 401
            ignore_https_errors=True,
            viewport={"width": 1200, "height": 800},
        )
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        context.add_init_script(_SKIP_FIRST_VISIT_DIALOGS + _HELPER_FUNCTIONS)
        context.on("request", lambda request: self.requests.append(request.url))
        context.on(
            "response", lambda answer: answer.ok or self.errors.append(f"{answer.status} {answer.url}")
        )
        context.on("console", lambda message: message.type != "error" or self.errors.append(message.text))
        context.on("weberror", lambda error: self.errors.append(str(error.error)))
        self.page = context.new_page()
        self.pane = self.page.locator("[data-cy=viewport-pane]")

    def until(self, condition, argument=None):
        self.page.wait_for_function(condition, arg=argument, polling=200)

    def open_series(self, number):
        self.until("number => series(number) && current()", number)
        uid = self.page.evaluate("number => series(number).displaySetInstanceUID", number)
        self.page.locator(f"#thumbnail-{uid}").dblclick()

    def open_seg(self, number):
        self.open_series(number)
        self.page.locator("[data-cy=yes-hydrate-btn]").click()
        self.pane.get_by_text("LOAD", exact=True).wait_for(state="detached")

    def scroll_to(self, series_number, instance_number):
        self.until("number => current()?.SeriesNumber == number", series_number)
        self.page.evaluate(
            """number => commandsManager.run('jumpToImage', {
                imageIndex: shown().getImageIds().findIndex(id => instance(id).InstanceNumber == number)
            })""",
            instance_number,
        )
        self.until("number => current()?.InstanceNumber == number", instance_number)

    def screen_pixels(self, size, resample=Image.Resampling.BOX):
        """Return a screenshot of the image area, resized to `size`."""
        screen = Image.open(BytesIO(self.page.screenshot())).convert("RGB")
        return np.asarray(screen.resize(size, resample, self.page.evaluate(_IMAGE_BOX)))

    def labels(self, series_number):
        """Return the flat label image that OHIF made of a SEG for each slice, by Instance Number."""
        slices = self.page.evaluate(_LABELS, series_number)
        return {int(number): np.frombuffer(b64decode(labels), np.uint8) for number, labels in slices}

    def annotation(self, caption):
        """Return the lines of the text that OHIF draws beside an SR's point."""
        lines = self.pane.locator("svg text", has_text=caption).first.locator("tspan")
        # On a busy machine OHIF may leave it out until the image is next drawn.
        wait_for(lambda: lines.count() or self.page.evaluate("shown()?.render()"), TIMEOUT_SECONDS, 0.5)
        return lines.all_text_contents()
