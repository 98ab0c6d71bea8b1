"""`aisctl demo --once` ends by itself. The cluster suite runs the demo with real engines."""

import argparse
from unittest import mock

from ascend_operator.cli.commands import demo


def test_once_stops_the_sandbox_after_the_answer(monkeypatch, capsys, tmp_path):
    sandbox = mock.create_autospec(demo.Sandbox, instance=True)
    sandbox.check_alive.side_effect = AssertionError("It went on serving.")
    monkeypatch.setattr(demo, "Sandbox", lambda: sandbox)
    monkeypatch.setattr(demo, "_stream", lambda url, question: iter(["Par", "is"]))
    for step in ("_wait_until_ready", "_show_overlap", "signal", "shell_setup"):
        monkeypatch.setattr(demo, step, mock.Mock())
    sandbox.service_address.return_value = ("10.0.0.1", 80)
    assert demo.run(argparse.Namespace(once=True, port=None, model=f"hostpath://{tmp_path}")) == 0
    assert "Paris" in capsys.readouterr().out
    sandbox.stop.assert_called_once_with()
