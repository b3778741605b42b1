"""Reads the file that --chat-template names."""

from pathlib import Path

from jinja2 import TemplateSyntaxError

from common.machine.errors import StartupError
from router_svc.preprocess.chat.clock import parse_template


def read_template(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        parse_template(template := Path(path).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    except TemplateSyntaxError as error:
        problem = f"is not a Jinja template: line {error.lineno}: {error.message}"
    else:
        if "messages" in template:
            return template
        problem = "is no chat template, since it never reads `messages`"
    raise StartupError(f"--chat-template {path} {problem}")
