"""Fails if a file names a model that the `openai` or `anthropic` package lists as retiring, or does not list.

    retiring.py PATH...
"""

import inspect
import re
import sys
import typing
from pathlib import Path

from anthropic._data import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types.shared import chat_model

NAME: re.Pattern[str] = re.compile(r"(?<![\w.-])(?:gpt-\d|chatgpt-|claude-[a-z]+-\d|o[134](?![\w.]))(?:[\w.-]*\w)?")


def retiring() -> set[str]:
    _, heading, notes = inspect.getsource(chat_model).partition("Deprecated values:")
    if not heading:
        sys.exit("openai.types.shared.chat_model no longer lists deprecated models; find where it does now")
    return set(re.findall(r'"([\w.-]+)"', notes)) | set(DEPRECATED_MODELS)


def listed() -> set[str]:
    return set(typing.get_args(chat_model.ChatModel)) | set(typing.get_args(typing.get_args(Model)[0]))


def main() -> None:
    going, known = retiring(), listed()
    paths = [Path(argument) for argument in sys.argv[1:]]
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    problems: list[str] = []
    for file in files:
        if file.is_dir() or file.suffix in (".png", ".svg"):
            continue
        for number, line in enumerate(file.read_text().splitlines(), 1):
            for name in NAME.findall(line):
                if name in going or name not in known:
                    problems.append(f"{file}:{number}: {name} is {'retiring' if name in going else 'not listed'}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
