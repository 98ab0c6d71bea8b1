"""The real Codex CLI against the router. `test_codex.py` runs this without a network.

Usage: python -m tests.support.codex_session CODEX FOLDER
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from tests.support.router_agents import TOO_LONG, calling, refusing, roles_of
from tests.support.router_rig import Rig, text_of

ANSWER = {"end": {"finish_reason": "stop"}, "after": 2}


def documented_settings(url):
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    return page.split("```toml\n")[1].split("```")[0].replace("http://chat.default.svc:8000", url)


async def converse(program, home):
    async def codex(*words):
        variables = {"PATH": os.defpath, "HOME": home, "CODEX_HOME": home, "AIS_KEY": "sesame"}
        done = await asyncio.to_thread(
            subprocess.run,
            [program, "exec", "--skip-git-repo-check", *words],
            cwd=home,
            env=variables,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
        print(done.stderr)
        return done

    async with Rig() as rig:
        prefill, decode = await rig.start_pair(api_key="sesame")
        Path(home, "config.toml").write_text(documented_settings(rig.url("")))

        decode.scripts = [calling("exec_command", {"cmd": "echo $((6 * 7))"}), ANSWER]
        done = await codex("--sandbox=danger-full-access", "What is six times seven?")
        assert (done.returncode, done.stdout.strip()) == (0, text_of(2))
        assert roles_of(decode.bodies[1]) == ["system", "user", "assistant", "tool"]
        assert "42" in decode.bodies[1]["messages"][-1]["content"]

        # Another mode adds instructions in the middle of the history.
        decode.scripts = [ANSWER]
        assert (await codex("--sandbox=read-only", "resume", "--last", "Go on.")).returncode == 0
        assert roles_of(decode.bodies[-1])[3:] == ["tool", "assistant", "user"]

        prefill.scripts = [refusing(TOO_LONG)]
        assert "context window" in (await codex("resume", "--last", "And on.")).stderr

        decode.scripts = [{"end": {"finish_reason": "length"}, "after": 2}] * 20
        done = await codex("-c", "model_providers.ascend.stream_max_retries=0", "Say much.")
        assert done.returncode != 0
        assert "max_output_tokens" in done.stderr


if __name__ == "__main__":
    asyncio.run(converse(*sys.argv[1:]))
