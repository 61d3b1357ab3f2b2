from rackbook.report.templating import sentence


def test_a_command_in_a_finding_is_set_as_code_and_stays_text():
    assert sentence("Run `a <b>` & `") == "Run <code>a &lt;b&gt;</code> &amp; `"
