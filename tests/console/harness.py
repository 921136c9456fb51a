"""A node harness that serves the console, with a signed-in HTTP client that runs no JavaScript."""

import csv
import html
import io
import re

import httpx
from pydicom.uid import generate_uid

from node.delivery.notice_worker import NoticeWorker
from tests.node import tiny
from tests.web.harness import TOKEN, WebHarness

SCORED = (tiny.TinyScored(), tiny.TinySingle())
HTML_NAME = "<img src=x onerror=alert(1)>^</a><b>Bobby"
FORMULA_NAME = '=HYPERLINK("x")^Eve'


class ConsoleHarness(WebHarness):
    def __enter__(self):
        super().__enter__()
        self.user = self.signed_in()
        return self

    def anonymous_client(self, **headers):
        headers = {"Accept": "text/html", "Origin": self.origin} | headers
        client = httpx.Client(base_url=self.origin, headers=headers, trust_env=False, timeout=60)
        return self._running.enter_context(client)

    def signed_in(self, name="admin", token=TOKEN):
        client = self.anonymous_client()
        assert client.post("/sign-in", data={"name": name, "token": token}).status_code == 303
        client.follow_redirects = True
        return client

    def study(self, make=tiny.make_pair, **attributes):
        """Analyse a new study, and return its UID."""
        uid = generate_uid()
        self.analyse(make(uid, **attributes))
        self.review()
        return uid

    def review(self):
        NoticeWorker(self.site).review()

    def page(self, path):
        response = self.user.get(path)
        assert response.status_code == 200, response.text
        return response.text

    def find(self, text="", state=""):
        return self.user.post("/search", data={"text": text, "state": state})

    def buttons(self, uid):
        return re.findall(rf'(?:href|action)="/studies/{uid}/([a-z-]+)"', self.page(f"/studies/{uid}"))

    def confirmation(self, uid, action):
        return {"seen": re.search(r'name="seen" value="(\w+)"', self.page(f"/studies/{uid}/{action}"))[1]}

    def press(self, uid, action, **fields):
        fields |= self.confirmation(uid, action)
        return text_of(self.user.post(f"/studies/{uid}/{action}", data=fields).text)

    def export(self, **fields):
        response = self.user.post("/export", data=fields)
        assert response.headers["Content-Type"].startswith("text/csv")
        return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


def listed(page):
    return re.findall(r'<tr id="study-([^"]+)"', page)


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
