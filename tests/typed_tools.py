"""A tool that says what it was given."""


def show(
    text: str = "",
    count: int = 0,
    share: float = 0.0,
    flag: bool = False,
    numbers: list[int] | None = None,
    table: dict[str, str] | None = None,
    either: int | str = 0,
    note: str | None = "",
):
    """Show.

    Args:
        text: Text.
        count: An integer.
        share: A number.
        flag: A boolean.
        numbers: A list.
        table: A mapping.
        either: A union.
        note: Optional text.
    """
    return repr([text, count, share, flag, numbers, table, either, note])
