"""Detects a placeholder, such as ${NAME}, given in place of a secret. Anyone could guess it."""

import re

_REFERENCE = re.compile(
    r"""
    \$\{ | \{\{ | [-_]\$[A-Z][A-Z_]{2,}\Z        # ${NAME}, {{ name }}, sk-$NAME
    | \A(?:
        \$[A-Za-z_]\w*\Z | \$\( | `.*`\Z         # the shell's, and Kubernetes' $(NAME)
        | %\w+%\Z | %\(\w+\)s\Z | \{[\w.:$-]+\}\Z | <[^<>]+>\Z | <%
        | (?i: \$?env(?::|\.|\(|\[) | os\.(?:environ|getenv) | process\.env\. )
    )
    """,
    re.VERBOSE,
)


def is_reference(text: str) -> bool:
    return _REFERENCE.search(text) is not None
