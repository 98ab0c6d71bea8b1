"""The script reader finds the words and variables that bash itself gives to `vllm serve`."""

import json
import subprocess
import sys

import pytest

from ascend_operator.cli.commands.importing import shell
from ascend_operator.cli.commands.importing.unknowns import Unknowns
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import files

SCRIPTS = {
    "continued lines": "vllm serve /m \\\n  --a 1 \\\n\t--b=2\\\n3 --c\\ d # --e\n",
    "quotes": r"""vllm serve '{"a": "$B"}' "{\"a\": \"\$B\\\n\"}" {\"a\":1} '' "" a'b'"c" $'d e'""",
    "lines in quotes": 'N=1\nvllm serve "{\n  \\"a\\": $N,\n  $N \\\n$N\n}" \'a\n  b\'',
    "variables": 'A=1 B=\'x  y\'\nC="$A $B"\nE=\nvllm serve $A ${A}2 $B "$B" a$B$E $E "$E" $C 5$',
    "defaults": 'A=1 E=\nvllm serve ${A:-2} ${E:-3} "${E-4}" ${U:-$A b} ${V:=5} $V ${A:+6} ${U:+7}',
    "a quoted default": 'M="${M:-/a b}"\nvllm serve "$M" "${N:-"c d"}" "x ${O:-} y"',
    "exports": 'export A=1 B\nB=2\nC=3\nexport C "D=4 5"\nE=6\ndeclare -x F=7\nvllm serve',
    "two assignments on a line": "A=1 B=2\nexport C=$A\nD=3 E=4 # why\n\nvllm serve $B $E",
    "later changes": "export A=1 B=2\nA=$A$A\nA+=x\nunset B\nvllm serve\nexport C=3",
    "its own variables": "export A=1\nA=2 B=$A vllm serve\nenv C=3 vllm serve\nvllm serve",
    "arrays": 'A=(--a "b c" # why\n --d)\nA+=(e)\nN=()\nvllm serve "${A[@]}" ${A[*]} "${N[@]}" $A',
    "arithmetic": "N=4\nvllm serve $((N * 2 + 1)) $(( ($N - 1) / 2 )) --p=$((8000+N))",
    "redirections": "cd . && nohup vllm serve a >log 2>&1 --b c </dev/null &\nwait",
    "a pipe": "set -eu\nvllm serve a 2>&1 | tee log",
    "a here-document": 'P=8\nJ=$(cat <<EOF\n{"a": $P,\n  "b": "\\$ ${P}"}\nEOF\n)\nvllm serve "$J"',
    "a quoted here-document": 'J=$(cat <<\'EOF\'\n{"a": "$P"}\nEOF\n)\nvllm serve "$J"',
    "a function": 'start() {\n  local p=$1\n  vllm serve --p $p "$@"\n}\nstart 1 "a b"\nstart 2',
    "a loop": "for n in 0 1; do\n  (export A=$n; vllm serve --r $n)\ndone\nvllm serve",
    "printf": r"""D=/d; J="$(
  printf \
    '{"a": "%s", "b": %d, "c": "100%%\t"}\n' "$D" 3
)"; printf -v K '%s,' a b c; vllm serve "$J" $K $(printf '%s-%d' x) "`echo a  $D`" """,
    "if": """for r in 0 1 2 3; do
  if [ "$r" -eq 0 ]; then A=(--first); elif [[ $r == [12] && ! $r = 2 ]]; then A=(); # why
  elif (( r > 2 )); then A=(--last); else A=(--other); fi
  vllm serve $r "${A[@]}"
done""",
    "tests": """E= X=ab
[ -z "$E" ] && vllm serve 1; [ -n "${U:-}" ] || vllm serve 2; [ "$X" = "a*" ] && vllm serve 3
[[ $X == "a*" ]] || vllm serve 4; ! test $X != ab && vllm serve 5; [ "$E" ] && vllm serve 6
[ ! -n "$E" -a $X = ab ] && vllm serve 7; [[ $X = c || $X == a? ]] && vllm serve 8
if [ 1 -gt 2 ] || [ 2 -le 2 ]; then vllm serve 9; fi; false || vllm serve 10""",
    "case": """for r in 0 2 p1 '*' z; do
  case "$r" in 0|1) A=a;; [2-3]) A=b ;; p*) A=c;; "*") A=d;; *) A=e;; esac; vllm serve $A
done""",
    "a branch not taken": """R=0; if [ $R != 0 ]; then A=(--b); export C=1; fi
[ $R = 1 ] && D=--d; case $R in 1) E=e;; esac; vllm serve "${A[@]}" $D "$E" ${E-unset}""",
    "jumps": """f() { [ $1 = 1 ] && return; vllm serve f$1; }
for r in 0 1 2 3 4; do [ $r = 2 ] && continue; if [ $r = 4 ]; then break; fi; f $r; done
(exec vllm serve a; vllm serve b); if true; then vllm serve c; exit; fi; vllm serve d""",
    "other alphabets": '# 启动\nexport A="通义 🙂"\nvllm serve "é $A é" --b=é',
}
RECORDER = """\
import json, os, sys
own = {name: value for name, value in os.environ.items() if len(name) == 1 and name != "_"}
print(json.dumps([sys.argv[2:], own]), file=open("calls", "a"))
"""


def read(tmp_path, text, **given):
    (tmp_path / "run.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    text, unknowns = files.read_text(str(tmp_path / "run.sh"), shell.LARGEST_SCRIPT), Unknowns()
    commands, _ = shell.read(text, "run.sh", given, unknowns)
    found = [[command.words, command.environment] for command in commands]
    if error := next(unknowns.within(found), None):
        raise error
    return found


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_is_read_as_bash_runs_it(tmp_path, kind):
    found = read(tmp_path, SCRIPTS[kind])
    (tmp_path / "vllm").write_text(f"#!{sys.executable} -S\n{RECORDER}")
    (tmp_path / "vllm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "LANG": "C.UTF-8"}
    subprocess.run(["bash", "run.sh"], cwd=tmp_path, env=environment, check=True)
    assert found == [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\\\n", "\\  \n"),
        lambda text: text + " \\\n\n",
    ],
)
def test_a_script_as_people_save_it_reads_like_the_clean_one(tmp_path, saved):
    clean = "export A=1\nvllm serve /m \\\n  --a '{\n}'"
    assert read(tmp_path, saved(clean)) == [[["/m", "--a", "{\n}"], {"A": "1"}]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\nA=$(touch ran)\nvllm serve $A", "line 2: Only running the script would give $(touch"),
        ("A=`touch ran`\nvllm serve $A", "line 1: Only running"),
        ("\nvllm serve ${A%/}", "line 2: Only running"),
        ("source env.sh\nvllm serve \\\n --a $B", "line 3: The script does not set $B"),
        ("A=1\nif [ -f x ]; then\nA=2\nfi\nvllm serve $A", "line 3: The value of $A depends on"),
        ("[ -f x ] && export A=2\nvllm serve", "line 1: The value of $A depends on line 1"),
        ("for n in $(seq 2); do\nvllm serve\ndone", "line 2: Whether this runs depends on line 1"),
        ("vllm serve \\\n # --a \\\n --b=1", "line 3: --b is not part of a command"),
        ("vllm serve /m \\\n --seed <seed> \\\n --a", "line 2: <seed> is not filled in"),
        ("vllm serve /m \\\n \u2013seed 1", "line 2: It holds the character U+2013"),
        ("A=1\nvllm serve '/m\n", "line 2: It is not a shell script"),
        ("A=$(printf %5s a)\nvllm serve $A", "line 1: Only running"),
        ("if cd x; then A=1; fi\nvllm serve $A", "line 1: The value of $A depends on"),
        ("R=$1\ncase $R in 0) A=1;; esac\nvllm serve $A", "not set $1. Give --set 1=VALUE"),
        ("vllm serve $((600 + $4))", "not set $4. Give --set 4=VALUE"),
        ('export A="${A:-<SOME_PATH>}/a"\nvllm serve', "<SOME_PATH> is not filled in"),
        ('export PATH="/a:${PATH:-}"\nvllm serve', "not set $PATH"),
        ("\nvllm serve /m --a\xa01", "line 2: It holds the character U+00A0"),
        ("if (( R > 0 )); then vllm serve; fi", "not set $R. Give --set R=VALUE"),
        ("A=xx\n" + "A=$A$A\n" * 40, "It expands to more than"),
        ("f() { f; f; }; f", "It nests too deeply"),
        ("for a in 1 2 3 4; do " * 12 + ":" + "; done" * 12, "It expands to more than"),
        ("#" * (shell.LARGEST_SCRIPT + 1), "It exceeds 1 MiB"),
    ],
    ids=lambda text: text[:40],
)
def test_what_cannot_be_resolved_is_named_and_never_run(tmp_path, monkeypatch, text, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnreadableError) as refusal:
        read(tmp_path, text)
    assert said in str(refusal.value)
    assert not (tmp_path / "ran").exists()


def test_a_given_value_replaces_the_scripts_own(tmp_path):
    text = "A=$(hostname)\nif [ -f x ]; then B=1; fi\nvllm serve $A $B $1"
    assert read(tmp_path, text, A="a", B="b", **{"1": "c"}) == [[["a", "b", "c"], {}]]


def test_a_given_array_has_as_many_words_as_its_value(tmp_path):
    assert read(tmp_path, 'vllm serve "${A[@]}" "${B[@]}"', A="", B="b c") == [[["b", "c"], {}]]
