"""`jobmesh completion`."""

from jobmesh.cli.subcommands import COMMANDS
from jobmesh.frontend.arguments import Parser

# Options are read from --help when they are asked for, so the script cannot fall behind the commands.
_SCRIPT = """\
_jobmesh() {
    local word=${COMP_WORDS[COMP_CWORD]} choices
    if [ "$COMP_CWORD" = 1 ] || [ "${COMP_WORDS[1]}" = help ]; then
        choices="%s help --help --version"
    elif [ "${word#-}" != "$word" ]; then
        choices=$(jobmesh "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oE -e '--[a-z][a-z0-9-]*' | sort -u)
    elif [ "$COMP_CWORD" = 2 ] && [ "${COMP_WORDS[1]}" = nodes ]; then
        choices="list check drain resume add remove"
    elif [ "${COMP_WORDS[1]}" = completion ]; then
        choices="bash zsh"
    fi
    COMPREPLY=($(compgen -W "$choices" -- "$word"))
}
complete -o default -F _jobmesh jobmesh"""


def main(arguments: list[str]) -> None:
    parser = Parser(
        "completion", "Prints a script that completes commands and options.", 'eval "$(jobmesh completion bash)"'
    )
    parser.add_argument("shell", choices=["bash", "zsh"])
    if parser.parse_args(arguments).shell == "zsh":
        print("autoload -U +X compinit bashcompinit && { (( $+functions[compdef] )) || compinit; } && bashcompinit")
    print(_SCRIPT % " ".join(COMMANDS))
