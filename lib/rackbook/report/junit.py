"""A run as JUnit XML: one test for each notebook's folder, and one for each rule there."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rackbook.record.findings import NO_VERDICT, Finding
from rackbook.record.result import Result

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit(results: Sequence[Result], waiting: Mapping[str, str], across: Sequence[Finding]) -> str:
    root = Element("testsuites", name="rackbook")
    for result in results:
        suite = _suite(root, result.folder.path.name, result.findings)
        suite.set("time", f"{result.seconds or 0:.3f}")
        if result.status != "passed":
            kind = "skipped" if result.status == "skipped" else "error"
            _case(suite, "runs to its end", kind, f"{result.status}: {result.error or ''}")
        else:
            _case(suite, "runs to its end")
    for name, why in waiting.items():
        _case(
            SubElement(root, "testsuite", name=name), "runs to its end", "error", f"not run. {why}"
        )
    if across:
        _suite(root, "the whole run", across)
    for element in (*root, root):
        for name, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
            element.set(name, str(len(list(element.iter(tag)))))
        element.set("skipped", str(len(list(element.iter("skipped")))))
    indent(root)
    return _NOT_XML.sub("", tostring(root, "unicode", xml_declaration=False)) + "\n"


def _suite(root: Element, name: str, findings: Sequence[Finding]) -> Element:
    suite = SubElement(root, "testsuite", name=name)
    rules = [found for found in findings if found.code.startswith("expectation-")]
    for found in rules:
        kind = {"expectation-missed": "failure", "expectation-unmatched": "error"}.get(found.code)
        _case(suite, found.subjects[0], kind, found.text)
    problems = [f.text for f in findings if f.level == "problem" and f not in rules]
    _case(suite, "finds no problem", "failure" if problems else None, "\n".join(problems))
    if doubts := [found.text for found in findings if found.code == NO_VERDICT]:
        _case(suite, "reaches a verdict", "error", "\n".join(doubts))
    return suite


def _case(suite: Element, name: str, kind: str | None = None, text: str = "") -> None:
    case = SubElement(suite, "testcase", classname=suite.get("name", ""), name=name)
    if kind:
        SubElement(case, kind, message=text.partition("\n")[0]).text = text
    elif text:
        SubElement(case, "system-out").text = text
