"""A written report, as a reader meets it."""

import csv
import json
import re
from html import unescape
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.folder = results
        self.source = (results / "report.html").read_text()
        self.titles = re.findall("<h2>(.*?)</h2>", self.source)
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.links = [link for link in self.links if not link.startswith("#")]

    def handle_data(self, data):
        self.text += data * (self.lasttag not in ("script", "style"))

    @property
    def first_screen(self):
        return self.source.split("<body>")[1].split("<h2>")[0]

    @property
    def headline(self):
        return unescape(re.search('class="headline">(.*?)</p>', self.source)[1])

    @property
    def data(self):
        """What its browser of pairs holds."""
        return json.loads(re.search('type="application/json">(.*?)</script>', self.source)[1])

    def sheet(self, name):
        with (self.folder / f"figures/{name}.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def table(self, name="table", intervals=False):
        """From its Markdown."""
        text = (self.folder / f"figures/{name}.md").read_text()
        lines = (text if intervals else re.sub(r" \([\d.]+–[\d.]+\)", "", text)).splitlines()
        names, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
        return [dict(zip(names, row, strict=True)) for row in rows]
