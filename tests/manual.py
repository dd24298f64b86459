"""Runs the examples on a page of the manual."""

import re
import shlex


def examples(text):
    """Commands in a `console` block are run, and those in an `sh` block need a user's own files or
    machines.
    """
    return re.findall(r"```(python|console)\n(.*?)```", text, re.DOTALL)


def run_examples(text, page_name, cli):
    names = {"__name__": "example"}
    for language, code in examples(text):
        if language == "python":
            exec(compile(code, page_name, "exec"), names)
        else:
            for line in code.splitlines():
                cli("", *shlex.split(line, comments=True)[1:])
