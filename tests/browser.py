"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from helpers import build_browser_command, wait_until

TIMEOUT_SECONDS = 120
SHIFT_MODIFIER = 8
# A character is readable if it is the topmost content at its position, and no ancestor clips it or replaces
# it with an ellipsis.
READABLE_TEXT_FUNCTION = """selector => [...document.querySelectorAll(selector)].map(element => {
  const isReadable = (parent, box) => {
    if (!parent.contains(document.elementFromPoint(box.right - 1, (box.top + box.bottom) / 2))) return false;
    for (let ancestor = parent; ancestor; ancestor = ancestor.parentElement) {
      const style = getComputedStyle(ancestor), bounds = ancestor.getBoundingClientRect();
      if (style.overflowX === "visible" || style.display === "inline") continue;
      const hasEllipsis = style.textOverflow === "ellipsis" && ancestor.scrollWidth > ancestor.clientWidth;
      const margin = hasEllipsis ? parseFloat(style.paddingRight) + parseFloat(style.fontSize) : -1;
      if (box.left < bounds.left - 1 || box.right > bounds.right - margin) return false;
    }
    return true;
  };
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  let text = "";
  for (let node; (node = walker.nextNode()); ) {
    for (let index = 0; index < node.length; index++) {
      range.setStart(node, index);
      range.setEnd(node, index + 1);
      if (isReadable(node.parentElement, range.getBoundingClientRect())) text += node.data[index];
    }
  }
  return text;
}).filter(Boolean)"""


class Browser:
    """One tab."""

    def __init__(self, process):
        self.process, self.message_id, self.session = process, 0, {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", flatten=True, **target)

    def send_command(self, method, **params):
        self.message_id += 1
        request = {"id": self.message_id, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (response := self._read_message()).get("id") != self.message_id:
            pass
        assert "error" not in response, response
        return response["result"]

    def _read_message(self):
        message = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "Chromium exited"
            message += byte
        return json.loads(message)

    def evaluate_script(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def reload_page(self):
        self.evaluate_script("document.body.replaceChildren()")  # so that the old page satisfies no wait
        self.send_command("Page.reload")

    def open_page(self, url):
        self.evaluate_script("document.body.replaceChildren()")
        self.send_command("Page.navigate", url=url)

    def wait_for_script(self, expression):
        wait_until(lambda: self.evaluate_script(f"Boolean({expression})"), TIMEOUT_SECONDS, 0.03)

    def press_keys(self, *keys, shift=False, repeat=False):
        """Press characters, or keys with DOM names such as "Enter"."""
        for key in keys:
            text = {"text": key} if len(key) == 1 else {}
            options = {"key": key, "modifiers": SHIFT_MODIFIER * shift, "autoRepeat": repeat}
            self.send_command("Input.dispatchKeyEvent", type="keyDown", **options, **text)
            self.send_command("Input.dispatchKeyEvent", type="keyUp", key=key)

    def move_mouse(self, selector):
        """Move the mouse to the center of the first matching element, and return that position."""
        box = self.evaluate_script(
            f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()"
        )
        position = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.send_command("Input.dispatchMouseEvent", type="mouseMoved", **position)
        return position

    def click_element(self, selector):
        position = self.move_mouse(selector)
        for event in ("mousePressed", "mouseReleased"):
            self.send_command("Input.dispatchMouseEvent", type=event, button="left", clickCount=1, **position)

    def list_readable_texts(self, selector):
        """Return the readable part of the text of each matching element that has one."""
        return self.evaluate_script(f"({READABLE_TEXT_FUNCTION})({json.dumps(selector)})")

    def wait_for_texts(self, selector, count):
        """Return `list_readable_texts` once it has at least `count` entries and has stopped changing."""
        deadline, previous_texts = time.monotonic() + TIMEOUT_SECONDS, None
        while (texts := self.list_readable_texts(selector)) != previous_texts or len(texts) < count:
            assert time.monotonic() < deadline, f"{selector} has the readable texts {texts}"
            previous_texts = texts
            time.sleep(1)
        return texts

    def save_screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send_command("Page.captureScreenshot")["data"]))


@contextmanager
def open_browser(directory, width, height):
    """Yield a `Browser` with a new profile and this viewport, or skip the test without Chromium."""
    if not (command := build_browser_command(directory)):
        pytest.skip("Chromium is not installed")
    # Chromium reads commands from file descriptor 3, and writes responses to 4.
    command = ["sh", "-c", 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 1>&2', "sh", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            browser = Browser(process)
            browser.send_command(
                "Emulation.setDeviceMetricsOverride",
                width=width,
                height=height,
                deviceScaleFactor=1,
                mobile=False,
            )
            yield browser
        finally:
            os.killpg(process.pid, signal.SIGKILL)
