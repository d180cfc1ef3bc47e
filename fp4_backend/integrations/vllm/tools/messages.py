"""Text from users, vLLM and peers, made fit for a line of a table or of the terminal."""


def printable(text: str) -> str:
    """Keeps a label on its line, and a terminal's escape codes out of it."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def cause_of(error: BaseException) -> str:
    cause = " ".join(str(error).partition(" [type=")[0].split())  # pydantic goes on to list every argument
    return cause or type(error).__name__
